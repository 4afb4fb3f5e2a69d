"""A stand-in for the OraRL authors' release, with wording of our own."""

FILES = {
    "canonical_data.py": "def adapt_canonical_row(row, root): return {**row, 'options': row.get('choices')}",
    "eval_prompt.py": """
def build_temporal_grounding_prompt(event): return f'when({event})'
def build_spatial_grounding_prompt(expression): return f'where({expression})'
def build_stvg_prompt(query): return f'both({query})'
def build_tracking_prompt(question): return f'follow({question})'
def build_seg_prompt(question, kind): return f'{kind}({question})'
def build_video_qa_mc_prompt(question, options): return f'pick({question}|{options})'
""",
    "eval_vllm.py": """
import sys
sys.path.insert(0, 'theirs')
def vsi_prompt(row): return f"vsi({row['question']})"
def image_prompt(args, row): return f"{args.task}({row['question']})", []
def longvideobench_prompt(row): return f"long({row['options']})", []
""",
    "revsi/eval_revsi_vllm.py": """
def normalise_item(row, number): return {'prompt': f"revsi({row['question']})"}
def build_conversation(item): return [{'role': 'system', 'content': 'Theirs.'}, {}]
""",
}


def write_release(folder):
    """Write the files that `data.release` reads into `folder`."""
    (folder / "eval" / "task" / "revsi").mkdir(parents=True)
    for name, text in FILES.items():
        (folder / "eval" / "task" / name).write_text(text)
