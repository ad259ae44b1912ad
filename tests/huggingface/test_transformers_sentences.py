"""sentence-transformers leaves out the padding on warpmax, as it does on flash attention."""

import pytest
import tokenizers
import torch
import transformers
from transformers import modeling_flash_attention_utils
from transformers_checks import assert_same_results
from transformers_models import GROUPED, LAYERS, SETTINGS, SMALL

from warpmax.transformers._sentences import _UNPADDED_BY_DEFAULT

OWN_SETTINGS = {
    "distilbert": {"hidden_dim": 64},
    "mistral": GROUPED | {"sliding_window": 4},
    "modernbert": SETTINGS["modernbert"] | {"cls_token_id": 1, "sep_token_id": 1},
}
WORDS = ["[PAD]", "[UNK]", *"abcdefgh"]
SENTENCES = ["a b c d e f g h a b c", "h", "c a f e d"]
LENGTHS = [len(sentence.split()) for sentence in SENTENCES]


def build(kind, attention):
    settings = SMALL | OWN_SETTINGS.get(kind, GROUPED) | {"max_position_embeddings": 14}
    config = transformers.AutoConfig.for_model(kind.replace("_", "-"), **settings)
    torch.manual_seed(0)
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("kind", _UNPADDED_BY_DEFAULT)
def test_models_that_are_unpadded_by_default_keep_sentences_apart(device, kind, attention_calls):
    """With the library's inputs, so that it runs where the library is not installed."""
    ours, eager = (build(kind, attention).to(device) for attention in ("warpmax", "eager"))
    rows = [torch.randint(2, 97, (length,)) for length in LENGTHS]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    flat = transformers.BatchEncoding(collate([{"input_ids": row.tolist()} for row in rows]))
    del flat["labels"]
    flat["position_ids"] += "roberta" in kind  # these count from after the padding's index
    want = [eager(row[None].to(device)).last_hidden_state for row in rows]
    got = ours(**flat.to(device)).last_hidden_state
    torch.testing.assert_close(got, torch.cat(want, 1), rtol=1e-4, atol=1e-4)
    assert [len(call.q) for call in attention_calls] == [sum(LENGTHS)] * LAYERS


@pytest.fixture
def load(tmp_path):
    library = pytest.importorskip("sentence_transformers", minversion="6.3")
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]")

    def loaded(kind, attention, device="cpu"):
        tokenizer.save_pretrained(tmp_path)
        build(kind, "eager").save_pretrained(tmp_path)
        settings = {"attn_implementation": attention}
        return library.SentenceTransformer(str(tmp_path), device=device, model_kwargs=settings)

    return loaded


def results(model):
    features = transformers.BatchEncoding(model.preprocess(SENTENCES)).to(model.device)
    embeddings = model.eval()(dict(features))["sentence_embedding"]
    model.zero_grad()
    (embeddings @ embeddings.T).triu().sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return embeddings.detach(), gradients


@pytest.mark.parametrize("kind", _UNPADDED_BY_DEFAULT)
def test_no_padding_reaches_attention(load, device, kind, attention_calls):
    got = results(load(kind, "warpmax", device))
    assert [len(call.q) for call in attention_calls] == [sum(LENGTHS)] * LAYERS
    assert_same_results(got, results(load(kind, "eager", device)))


def is_unpadded(model):
    return "cu_seq_lens_q" in model.preprocess(SENTENCES)


def test_other_models_are_unpadded_on_request(load):
    model = load("electra", "warpmax")
    assert not is_unpadded(model)
    want = results(model)
    model[0].unpad_inputs = True
    assert is_unpadded(model)
    assert_same_results(results(model), want)


def test_everything_else_stays_padded(load):
    loader = modeling_flash_attention_utils.lazy_import_flash_attention
    model = load("bert", "warpmax")
    assert modeling_flash_attention_utils.lazy_import_flash_attention is loader
    assert not model[0]._is_flash_attention_requested()
    model[0].model.set_attn_implementation("sdpa")
    assert not is_unpadded(model)
    model[0].model.set_attn_implementation("warpmax")
    assert is_unpadded(model)
    model[0].unpad_inputs = False
    assert not is_unpadded(model)
    assert not is_unpadded(load("bert", "sdpa"))
