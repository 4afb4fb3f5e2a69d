from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="orarl",
    version="0.1.0",
    description="RL post-training that learns from labels as oracle rollouts",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10,<3.13",  # verl's range
    # orarl/workers and orarl/trainer are symlinks, which find_packages follows.
    packages=find_packages(include=["orarl", "orarl.*"]),
    package_data={"orarl": ["py.typed"], "orarl.config": ["*.yaml", "*/*.yaml"], "orarl.reporting": ["page.*"]},
    install_requires=[
        # Exactly the tested versions, since we rely on details of these.
        "torch==2.11.0",
        "transformers==5.9.0",
        "verl==0.9.1",
        "tensordict>=0.10,<0.11",
        "ray[default]>=2.52",
        "hydra-core>=1.3,<1.4",
        "omegaconf>=2.3,<2.4",
        "numpy>=2",
        "peft>=0.18",
        "pyarrow>=19",
        "datasets>=4",
        "huggingface-hub>=1",
        "filelock>=3.12",
        "jinja2>=3.1",
        "pebble>=5.1",
        "plotly>=6",
        "scipy>=1.13",
        "pydantic>=2.9",
        "tqdm>=4.66",
        "loky>=3.5",
        "cloudpickle>=3",
        "diskcache>=5.6",
        "tenacity>=9",
        "psutil>=5.9",
        "openpyxl>=3.1",
        "regex",
    ],
    extras_require={
        "vllm": ["vllm==0.24.0"],
        "video": ["av>=15", "pillow>=11", "torchvision", "num2words", "pycocotools>=2.0.8"],
        "hybrid": ["flash-linear-attention[tilelang]>=0.6"],  # on an H100, its Triton kernels refuse Triton 3.6
        "quantize": ["bitsandbytes>=0.49"],
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb"],
        "mlflow": ["mlflow-skinny", "sqlalchemy", "alembic"],
        "math": ["math-verify[antlr4_9_3]>=0.8"],
        "test": [
            "pytest>=8",
            "pytest-timeout",
            "pytest-xdist",
            "selenium",
            "ruff",
            "mypy",
            "import-linter>=2.18",
            "nbclient",
            "ipykernel",
            "fla-core>=0.6; sys_platform == 'linux'",
        ],
    },
)
