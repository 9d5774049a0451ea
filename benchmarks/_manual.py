"""The manual's own code, so that what is measured and tested is what a reader copies."""

import re
from pathlib import Path
from types import SimpleNamespace

GUIDES = Path(__file__).parents[1] / "docs" / "guides"
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def run_blocks(page: Path, holding: str = "") -> SimpleNamespace:
    """Runs the blocks that hold this text, as a main script, and gives what they define."""
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in PYTHON_BLOCK.finditer(text):
        if holding in block[1]:
            padding = "\n" * text.count("\n", 0, block.start(1))  # a traceback shows the page's own lines
            exec(compile(padding + block[1], str(page), "exec"), names)
    return SimpleNamespace(**names)
