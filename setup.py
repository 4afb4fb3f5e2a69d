import sys
from pathlib import Path

from setuptools import find_packages, setup

if sys.platform == "win32":
    sys.exit("orarl does not run on Windows itself. Install it in WSL, the Windows Subsystem for Linux.")

# Only the releases of vLLM with which our adapter has been tested. docs/install.md says how each was.
VLLM = "vllm>=0.24,<0.37,!=0.25.*,!=0.26.*,!=0.27.*,!=0.28.*,!=0.29.*,!=0.30.*,!=0.33.*,!=0.34.*,!=0.35.*"

setup(
    name="orarl",
    version="0.1.0",
    description="RL post-training that learns from labels as oracle rollouts",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10,<3.14",  # the tensordict that verl needs has no build for 3.14
    # orarl/workers and orarl/trainer are symlinks, which find_packages follows.
    packages=find_packages(include=["orarl", "orarl.*"]),
    package_data={"orarl": ["py.typed"], "orarl.config": ["*.yaml", "*/*.yaml"], "orarl.reporting": ["page.*"]},
    entry_points={"console_scripts": ["orarl = orarl.__main__:main"]},
    install_requires=[
        # These are ranges, so that a user's own torch stays in place. scripts/locks/ has the exact versions.
        "torch>=2.11,<3",
        "transformers>=5.9,<6",
        "verl>=0.9,<0.10",  # pip takes 0.9.0 on Python 3.13 and later, which 0.9.1 does not admit
        "orjson",  # verl imports it, and does not declare it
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
        "packaging",
        "regex",
        "xxhash>=3",
        "httpx",
        "aiohttp>=3.9",
        "websockets>=15",
        "jsonschema>=4.18",
        "rapidfuzz>=3",
        "sacrebleu>=2.4",
    ],
    extras_require={
        "vllm": [f"{VLLM}; sys_platform == 'linux'"],
        "video": ["av>=15", "pillow>=11", "torchvision", "num2words", "pycocotools>=2.0.8"],
        # On an H100, its Triton kernels refuse Triton 3.6.
        "hybrid": [
            "flash-linear-attention[tilelang]>=0.6; sys_platform == 'linux'",
            # tilelang compiles with these. torch pins this package, so the compiler is that of torch's headers.
            "cuda-toolkit[nvcc,cccl,crt,nvvm]; sys_platform == 'linux'",
        ],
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
            "mkdocs>=1.6,<2",
            "import-linter>=2.18; python_version >= '3.11'",
            "nbclient",
            "ipykernel",
            "openenv==0.10.0",
            "trl",
            "openai",
            "openai-agents",
            "uv",
            "pip",
            # The transformers of Python 3.10 would call these kernels on a CPU.
            "fla-core>=0.6; sys_platform == 'linux' and python_version >= '3.11'",
        ],
    },
)
