"""What the trainer is told of a verifiers task. The task itself stays in the other interpreter."""

import hashlib
import json
from typing import Any


def row(prompt: Any, answer: Any, content: Any) -> dict[str, Any]:
    """The prompt's last text, any answer, and a digest by which equal tasks stay on one side of a split."""
    last = prompt[-1].get("content") if isinstance(prompt, list) and prompt else prompt
    text = json.dumps(content, sort_keys=True, default=lambda value: type(value).__name__)
    return {
        "question": last if isinstance(last, str) else "",
        "answers": [str(answer)] if isinstance(answer, str | int | float) and answer != "" else [],
        "digest": hashlib.blake2b(text.encode(), digest_size=8).hexdigest(),
    }
