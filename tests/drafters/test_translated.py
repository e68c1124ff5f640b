"""A draft model with another tokenizer."""

import json

import mlx.core as mx
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

import edgespec
from edgespec.models.runners.fused import FusedRunner
from edgespec.models.runners.stock import StockRunner
from tests.doubles import scripted
from tests.seeing import drawing, make_seeing_model, saved
from tests.tiny import END, SMOL, SPECIAL, TEMPLATE, WIDTH, make_model, write_tokenizer

PROMPT = "the cat sat on the mat; the cat sat on the hat, and that was the end of that"
UNPRINTABLE = dict.fromkeys([*range(32), *range(127, END + 1)], float("-inf"))
SETTINGS = {"max_tokens": 30, "logit_bias": UNPRINTABLE, "draft_tokens": 3}
SAMPLED = {"temperature": 1.0, "seed": 5}
BRACKETS = (
    "{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}"
    "<s>[{{ m.role }}] {{ m.content }}</s>{% endfor %}{{ '<s>[assistant] ' if add_generation_prompt }}"
)


def make_twin(folder, kind="llama"):
    """The tiny model of that kind with the ids of its bytes reversed. Given the same text, it says the same."""
    file = make_model(folder, kind) / "tokenizer.json"
    tokenizer = json.loads(file.read_text(encoding="utf-8"))
    tokenizer["model"]["vocab"] = {text: 255 - token for text, token in tokenizer["model"]["vocab"].items()}
    file.write_text(json.dumps(tokenizer), encoding="utf-8")
    order = mx.array([*range(255, -1, -1), *range(256, WIDTH)])
    weights = mx.load(str(folder / "model.safetensors"))
    weights = {name: each[order] if len(each) == WIDTH else each for name, each in weights.items()}
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return folder


def make_pieces(folder):
    """A model with SentencePiece's ways: a mark for a space, one more at the very start, and bytes as a fallback."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), (".", "\n"), ("1", "2")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *SPECIAL, *"▁thea.\n12", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(make_model(folder, seed=3) / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return make_twin(tmp_path_factory.mktemp("twin"))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return make_pieces(tmp_path_factory.mktemp("pieces"))


@pytest.fixture
def read(monkeypatch):
    """Returns the tokens that a session's draft model was given in each pass."""
    passes = {}
    for runner in (FusedRunner, StockRunner):

        def run(self, batch, taps=(), run=runner.run):
            passes.setdefault(self, []).extend(rows.tokens.tolist() for rows in batch)
            return run(self, batch, taps)

        monkeypatch.setattr(runner, "run", run)
    return lambda session: passes[session._engine.scheduler.drafters["model"].model.runner]


def plainly(session, prompt, **settings):
    return session.sequence(prompt, **settings | {"draft_tokens": 0}).run().tokens


@pytest.mark.parametrize("kind", ["llama", "gemma3", "lfm2"])
def test_a_model_that_says_the_same_text_is_always_right(tiny, tmp_path, either_backend, notices, kind):
    session = edgespec.load(tiny(kind), draft=make_twin(tmp_path, kind))
    assert "its drafts are translated through text" in notices()[0]
    for settings in (SETTINGS, SETTINGS | SAMPLED | {"repetition_penalty": 1.5}):
        reply = session.sequence(PROMPT, **settings).run()
        assert reply.tokens == plainly(session, PROMPT, **settings)
        assert reply.stats.accepted == reply.stats.drafted > 15


def test_it_stays_right_through_batches_rollback_forks_and_resuming(tiny, twin, tmp_path, read):
    session, settings = edgespec.load(tiny(), draft=twin), SETTINGS | SAMPLED
    prompts = [PROMPT + ending for ending in ("", " day", ". Then")]
    replies = list(session.generate(prompts, raw=True, **settings))
    assert sum(map(len, read(session))) < 2 * len(PROMPT) + 3 * 40  # the shared start is read once
    assert [reply.tokens for reply in replies] == [plainly(session, prompt, **settings) for prompt in prompts]

    sequence = session.sequence(PROMPT, **settings)
    session.advance([sequence])
    checkpoint = sequence.checkpoint()
    for _ in range(3):
        session.advance([sequence])
    sequence.save(tmp_path / "half.edgespec")
    other = sequence.fork(seed=6)
    sequence.restore(checkpoint)
    read(session).clear()
    again = [sequence.run(), session.resume_sequence(tmp_path / "half.edgespec").run()]
    assert [reply.tokens for reply in again] == [replies[0].tokens] * 2
    sequence.restart(PROMPT[:-4] + "this", **settings)
    again += [other.run(), sequence.run()]
    assert max(map(len, read(session))) < 10  # none of them read its prompt again
    assert [reply.stats.acceptance for reply in replies + again] == [1] * 7


def test_its_drafts_obey_a_regex(tiny, twin):
    session = edgespec.load(tiny(), draft=twin)
    settings = {"regex": "[a-f]{12}-[0-9]{12}", "draft_tokens": 3, **SAMPLED}
    reply = session.sequence(PROMPT, **settings).run()
    assert reply.tokens == plainly(session, PROMPT, **settings)
    assert reply.stats.accepted == reply.stats.drafted > 12


@pytest.mark.parametrize("draft_tokens", [None, 4])
def test_stray_bytes_and_control_tokens_change_nothing(tiny, pieces, draft_tokens):
    settings = {"max_tokens": 16, "logit_bias": {END: -100, 256: 3}, "draft_tokens": draft_tokens, **SAMPLED}
    for target, drafter in ((tiny(), pieces), (pieces, tiny("lfm2"))):
        session = edgespec.load(target, draft=drafter)
        for prompt in ([256], list("é☃".encode())[:-1], PROMPT):
            assert session.sequence(prompt, **settings).run().tokens == plainly(session, prompt, **settings)


def test_it_reads_a_chat_in_its_own_template(tmp_path, read):
    target, drafter = make_model(tmp_path / "target"), make_model(tmp_path / "drafter")
    write_tokenizer(target, TEMPLATE.replace("assistant\n", "assistant\n<think>\n\n</think>\n"))
    write_tokenizer(drafter, BRACKETS, ["<s>", "</s>"])
    session = edgespec.load(target, draft=drafter)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?")]
    read(session).clear()
    request = {"messages": [{"role": role, "content": content} for role, content in turns]}
    next(session.generate([request], **SETTINGS))
    seen = "".join({256: "<s>", 257: "</s>"}.get(token) or chr(token) for rows in read(session)[:2] for token in rows)
    assert seen.startswith(
        "<s>[user] Be brief.\n\nHi</s><s>[assistant] Hello</s><s>[user] Why?</s><s>[assistant] "
    )  # then a hint


def test_it_drafts_after_pictures(pieces, tmp_path):
    session = edgespec.load(make_seeing_model(tmp_path), draft=pieces)
    replies = [
        session.chat(**SETTINGS | {"draft_tokens": count}).send("What is it?", images=[saved(drawing())])
        for count in (0, 3)
    ]
    assert replies[0].tokens == replies[1].tokens
    assert replies[1].stats.drafted


@pytest.mark.real
def test_a_real_model_goes_on_from_inside_a_word_or_an_indent(tiny, pieces):
    text = "def théorie():\n    return 12 wonders.\n"
    for target in (tiny(), pieces):
        session, script = scripted(target)
        session.set_draft(SMOL, draft_bits=8)
        prompt, whole = session.encode(text * 3), session.encode(text * 4)
        script.tokens, script.start = whole[len(prompt) :], len(prompt)
        reply = session.sequence(prompt, draft_tokens=2, max_tokens=len(script.tokens)).run()
        assert reply.tokens == script.tokens
        assert reply.stats.accepted > 0.6 * len(reply.tokens)
        assert reply.stats.acceptance > 0.9
