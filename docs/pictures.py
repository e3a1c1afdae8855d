"""Draws each page's picture by running its first example: `python docs/pictures.py [PAGE ...]`."""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parent

for page in [DOCS / f"{name}.md" for name in sys.argv[1:]] or sorted(DOCS.glob("*.md")):
    text, picture = page.read_text(), f"pictures/{page.stem}.png"
    if f"({picture})" in text:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], {})
        plt.savefig(DOCS / picture, dpi=80, bbox_inches="tight")
        plt.close("all")
