"""Which layers are quantized, and how patterns pick them."""

import itertools
import pickle
from fnmatch import fnmatchcase

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fp8linear as fl
from fp8linear.policy import HEAD, IGNORED, ROUTER, TOWER, Patterns, Policy, patterns
from fp8linear.quant.schemes import INT8_ROTATED, MXFP8

PARTS = ["a", "b", "ab", "1", "10"]
names = st.lists(st.sampled_from(PARTS), min_size=1, max_size=5).map(".".join)
globs = st.lists(st.sampled_from([*PARTS, "*", "a*", "?", "*b", "[ab]", "1[!.]"]), min_size=1, max_size=3).map(".".join)

DEFINITIONS = {
    patterns.whole_parts: lambda pattern, name: fnmatchcase(f".{name}.", f"*.{pattern}.*"),
    patterns.exact: lambda pattern, name: pattern == name,
    patterns.glob: lambda pattern, name: fnmatchcase(name, pattern),
    patterns.substring_or_glob: lambda pattern, name: pattern in name or fnmatchcase(name, pattern),
}


@pytest.mark.parametrize("syntax", DEFINITIONS)
@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(globs, max_size=8), st.lists(names, min_size=1, max_size=8))
def test_the_index_finds_what_trying_every_pattern_finds(syntax, entries, layers):
    compiled = pickle.loads(pickle.dumps(Patterns(entries, syntax)))
    for name in layers:
        assert set(compiled.matching(name)) == {entry for entry in entries if DEFINITIONS[syntax](entry, name)}


def test_a_name_is_tested_against_few_of_many_patterns():
    tried = []

    def counting(pattern):
        anchor, test = patterns.whole_parts(pattern)
        return patterns.Rule(anchor, lambda name, _: tried.append(pattern) or test(name, pattern))

    entries = [f"layers.{i}.experts.{j}.{end}" for i in range(50) for j in range(50) for end in ("up_proj", "w*")]
    assert list(Patterns(entries, counting).matching("model.layers.7.experts.9.w1")) == ["layers.7.experts.9.w*"]
    assert len(tried) == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("model.layers.0.mlp.gate_proj", None),
        ("model.layers.0.mlp.gate", ROUTER),
        ("model.layers.0.mlp.gate.router_mlp.fc1", ROUTER),
        ("lm_head", HEAD),
        ("model.layers.46.shared_head.head", HEAD),
        ("model.visual.blocks.0.attn.qkv", TOWER),
        ("model.embed_audio.embedding_projection", TOWER),
        ("mm_whisper_embeddings.whisper_encoder.transformer.layers.0.attention.wq", TOWER),
    ],
)
def test_default_roles(name, reason):
    assert Policy().why_left(name) == reason


def test_ignore_wins_over_include_and_include_over_the_role():
    policy = Policy(ignore="blocks.0", include=["visual", "lm_head"])
    assert policy.why_left("visual.blocks.0.mlp.fc1") == IGNORED
    assert policy.scheme_for(MXFP8, "visual.blocks.1.mlp.fc1") == MXFP8
    assert policy.scheme_for(MXFP8, "lm_head") == INT8_ROTATED
    assert policy.scheme_for(MXFP8, "decoder", head=True) is None
    assert policy.scheme_for(MXFP8, "layers.0.mlp.gate") is None


def test_a_model_that_is_only_a_tower_is_quantized():
    tower = "vision_model.encoder.layers.0.mlp.fc1"
    assert Policy().for_layers([tower, "classifier"]).why_left(tower) is None
    assert Policy().for_layers([tower, "classifier"]).why_left("classifier") == HEAD
    assert Policy().for_layers([tower, "text_model.layers.0.mlp.fc1"]).why_left(tower) == TOWER


@pytest.mark.parametrize(("bad", "says"), [([0], "not a string"), (5, "not a string"), ("re:(", "regular expression")])
def test_bad_patterns_are_named(bad, says):
    with pytest.raises(fl.Error, match=f"include: .*{says}"):
        Policy(ignore=None, include=bad)


def test_a_pattern_that_picks_nothing_is_refused():
    Policy("mlp", "lm_head").check_used(["layers.0.mlp.up_proj", "lm_head"], "look again")
    with pytest.raises(fl.Error, match="include pattern 'visul' matches no module; look again"):
        Policy("mlp", "visul").check_used(["layers.0.mlp.up_proj", "visual"], "look again")


@pytest.mark.parametrize("syntax", [patterns.whole_parts, patterns.prefix_or_suffix])
@pytest.mark.parametrize(
    "expression", ["(.*)*x", "(.|..)+(?=x)", "(.*)(.*)(.*)(.*)(.*)(.*)\\6x", "((a{999}){999}){999}"]
)
def test_a_slow_pattern_picks_nothing_or_is_refused(syntax, expression, monkeypatch):
    """Python's own matcher would outlast any run of the tests."""
    monkeypatch.setattr(patterns, "_FIRST_SECONDS", 0.02)
    pattern = f"re:{expression}" if syntax is patterns.whole_parts else expression
    try:
        outcome = Patterns([pattern], syntax).picks("model.language_model.layers.10.self_attn.q_proj" * 2)
    except fl.Error as error:
        outcome = str(error).removeprefix(f"the pattern {pattern!r} ")[:11]
    assert outcome in (False, "takes too l", "counts over")


def test_many_patterns_that_are_each_fast_enough_are_refused_together(monkeypatch):
    monkeypatch.setattr(patterns, "thread_time", itertools.count(step=0.3).__next__)  # so each match takes that long
    with pytest.raises(fl.Error, match="takes too long"):
        Patterns([f"re:layer{number}" for number in range(9)]).picks("model.norm")
