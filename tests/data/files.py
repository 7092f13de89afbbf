"""Writing data files, and reading them as training does."""

import json

from dsv3.data import token_cache
from dsv3.data.batches import load_data
from dsv3.data.tokenizer import ByteTokenizer

TEXT = "".join(f"Line {n} of the café's text.\n" for n in range(100))


def load(path, eval_data=None, seq_len=16, tokenizer=None, vocab_size=300):
    tokenizer = tokenizer or ByteTokenizer()
    return load_data(path, eval_data, tokenizer, seq_len=seq_len, vocab_size=vocab_size)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def targets(sequences):
    tokens, scored = sequences.batch(0, len(sequences), None)
    return bytes(tokens[:, 1:][scored[:, 1:]].tolist())


def stream(path, tokenizer=None):
    return token_cache.tokenise(path, tokenizer or ByteTokenizer()).stream.tolist()
