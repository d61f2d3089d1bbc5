import pytest
from hypothesis import given
from hypothesis import strategies as st

from motorpool.engine.text.prefix_cache import PrefixCache
from motorpool.engine.text.tokenizer import Tokenizer

from ..support.vocabularies import byte_level, metaspace

STYLES = {
    "plain": byte_level(),
    "BOS and EOS": byte_level(wrapped=True),
    "prefix space": byte_level(prefix_space=True),
    "stripping": byte_level({"<s>": {"rstrip": True}, "</s>": {"lstrip": True}}),
    "overlapping": byte_level({"<s>": {}, "<s>x": {}, "</s>": {}, "s></": {}, "</s><s>": {}}),
    "not special": byte_level({"<s>": {}, "<s>a": {"special": False}, "</s>": {}}),
    "single word": byte_level({"<s>": {"single_word": True}, "</s>": {}}),
    "normalised": byte_level({"<s>": {"normalized": True}, "</s>": {}}),
    **{f"Metaspace {scheme}": metaspace(scheme) for scheme in ("first", "always", "never")},
}
text = st.lists(
    st.sampled_from(["<s>", "</s>", "a", "b", "x", " ", "\n", "é", "<", "s>"]), max_size=8
).map("".join)


def cache_of(definition=STYLES["plain"], **options):
    return PrefixCache(Tokenizer(definition), min_chars=0, **options)


@pytest.mark.parametrize("style", STYLES)
@given(edits=st.lists(st.tuples(st.integers(0, 6), text), max_size=8), wrap=st.booleans())
def test_it_equals_the_plain_tokenizer(style, edits, wrap):
    plain, cache, chat = Tokenizer(STYLES[style]), cache_of(STYLES[style]), ""
    for dropped, more in edits:
        chat = chat[: max(0, len(chat) - dropped)] + more
        assert cache.encode(chat, wrap=wrap).tolist() == plain.encode(chat, wrap=wrap).tolist()


def test_a_miss_stores_every_boundary_and_a_hit_only_the_deepest():
    cache, seen = cache_of(), []
    cache.on_hit.append(lambda: seen.append("hit"))
    cache.on_miss.append(lambda: seen.append("miss"))
    cache.encode("<s>a</s><s>b</s>")
    assert cache.statistics()[:3] == (0, 1, 4)
    cache.encode("<s>a</s><s>b</s><s>c</s><s>d")
    assert cache.statistics()[:3] == (1, 1, 5)
    assert seen == ["miss", "hit"]


def test_it_can_be_seeded_and_cleared():
    cache = cache_of()
    cache.seed(["<s>system</s>"])
    cache.encode("<s>system</s>hello")
    assert cache.statistics()[:2] == (1, 0)
    cache.clear()
    assert cache.statistics()[2:] == (0, 0)


def test_it_is_inert_without_special_tokens():
    cache = cache_of(byte_level({}))
    assert len(cache.encode("<s>ab</s>")) == 8
    assert cache.statistics() == (0, 0, 0, 0)


def test_it_is_bounded_and_a_frequent_prefix_outlasts_a_scan():
    cache, popular = cache_of(max_bytes=50_000), "system " * 20 + "</s>"
    for _ in range(20):
        cache.encode(popular)
    for index in range(500):
        cache.encode(f"{index} " * 40 + "</s>")
        assert cache.statistics().num_bytes <= 50_000
    hits = cache.statistics().hits
    cache.encode(popular)
    assert cache.statistics().hits == hits + 1
