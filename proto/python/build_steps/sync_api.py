"""Derives the blocking API from the asyncio one, so that each operation is written once."""

import re
import shutil
from pathlib import Path

#: Patterns and their replacements, in order. An asyncio name starts with `Async` or ends with
#: `_async`, and its blocking counterpart has the same name without that.
SUBSTITUTIONS = [
    (r"\basync (def|for|with)\b", r"\1"),
    (r"\bawait ", ""),
    (r"\b__a(enter|exit)__\b", r"__\1__"),
    (r"\ba(closing|next)\b", r"\1"),
    (r"\bpush_async_callback\b", "callback"),
    (r"\bAsyncGenerator\[(.*), None\]", r"Generator[\1, None, None]"),
    (r"\b(_?)Async(?=[A-Z])", r"\1"),
    (r"(?<=\w)_async\b", ""),
]


def generate_sync_api(package: Path) -> None:
    shutil.rmtree(package / "_sync", ignore_errors=True)
    (package / "_sync").mkdir()
    for source in (package / "_async").glob("*.py"):
        text = source.read_text("utf-8")
        for pattern, replacement in SUBSTITUTIONS:
            text = re.sub(pattern, replacement, text)
        header = f"# Generated from _async/{source.name}. Do not edit.\n"
        (package / "_sync" / source.name).write_text(header + text, "utf-8")
