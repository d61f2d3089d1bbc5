"""Small tokenizer.json files, in the styles that real models use."""

import json

_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}


def _definition(pieces, merges, added, wrapped, **parts):
    """`added` maps each token to its flags that aren't the usual ones."""
    vocab = {piece: index for index, piece in enumerate(dict.fromkeys([*added, *pieces]))}
    for left, right in merges:
        vocab.setdefault(left + right, len(vocab))
    tokens = [{"id": vocab[text], "content": text} | _FLAGS | added[text] for text in added]
    text = {"Sequence": {"id": "A", "type_id": 0}}
    bos, eos = ({"SpecialToken": {"id": name, "type_id": 0}} for name in ("<s>", "</s>"))
    wrapping = {
        "type": "TemplateProcessing",
        "single": [bos, text, eos],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            name: {"id": name, "ids": [vocab.get(name)], "tokens": [name]}
            for name in ("<s>", "</s>")
        },
    }
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": tokens,
            "normalizer": None,
            "post_processor": wrapping if wrapped else None,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
        | parts
    )


def byte_level(added=None, *, wrapped=False, prefix_space=False):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    pieces = map(chr, [*visible, *range(256, 512 - len(visible))])
    merges = [["a", "b"], ["Ġ", "a"], ["Ġ", "Ġ"], ["Ċ", "Ċ"], ["<", "s"]]
    step = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True}
    step["use_regex"] = True
    added = {"<s>": {}, "</s>": {}} if added is None else added
    return _definition(pieces, merges, added, wrapped, pre_tokenizer=step, decoder=step)


def metaspace(scheme):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    merges = [["▁", "a"], ["a", "b"], ["▁", "▁"]]
    added = {"<s>": {}, "</s>": {}}
    return _definition("▁ab<>/sx\né", merges, added, True, pre_tokenizer=step, decoder=step)
