"""Models from transformers, torchvision, timm and PEFT, as they come, with random weights."""

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastlin
from tests.helpers.oracle import ANY_PROGRESS, assert_fits_as_dense
from tests.helpers.support import (
    assert_close,
    assert_matches_dense,
    choices,
    dense_jacobian,
    forced,
    offsets_of,
    prior,
)
from tests.helpers.zoo import shaken

pytestmark = ANY_PROGRESS

TEXT = {"vocab_size": 19, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "num_labels": 3}
WIDE = {"intermediate_size": 12}
PLACES = {"max_position_embeddings": 8}


def gpt2(kind="GPT2ForSequenceClassification", **changes):
    return getattr(transformers, kind)(
        transformers.GPT2Config(**TEXT, **SMALL, **PLACES, **changes)
    )


def bert(kind="BertForSequenceClassification"):
    return getattr(transformers, kind)(transformers.BertConfig(**TEXT, **SMALL, **WIDE, **PLACES))


def llama():
    config = transformers.LlamaConfig(**TEXT, **SMALL, **WIDE, num_key_value_heads=1)
    return transformers.LlamaForSequenceClassification(config)


def vit():
    config = transformers.ViTConfig(**SMALL, **WIDE, image_size=8, patch_size=4)
    return transformers.ViTForImageClassification(config)


def timm_resnet():
    block = timm.models.resnet.BasicBlock
    model = timm.models.ResNet(
        block, (1, 1, 1, 1), 3, stem_width=4, stem_type="deep", channels=(8, 4, 6, 6)
    )
    return model


def text(side):
    def encode(examples, length):
        mask = torch.arange(length) < torch.linspace(length, 2, examples).long()[:, None]
        mask = (mask if side == "right" else mask.flip(1)).long()
        ids = torch.randint(2, 19, (examples, length)) * mask
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})

    return encode


def unpadded(examples, length):
    """A fit leaves padding out, which tests/integrations/test_transformers.py checks."""
    return transformers.BatchEncoding({"input_ids": torch.randint(2, 19, (examples, length))})


def pixels(examples, _):
    return transformers.BatchFeature({"pixel_values": torch.randn(examples, 3, 8, 8)})


def images(examples, _):
    return torch.randn(examples, 3, 34, 34)


#: The model, its inputs, its head, and the precision of its own float64 pass.
MODELS = {
    "gpt2-right": (gpt2, text("right"), "score", 1e-9),
    "gpt2-left": (gpt2, text("left"), "score", 1e-9),
    "gpt2-eager": (lambda: gpt2(attn_implementation="eager"), text("left"), "score", 1e-9),
    "bert-right": (bert, text("right"), "classifier", 1e-9),
    "bert-left": (bert, text("left"), "classifier", 1e-9),
    "bert-tokens": (lambda: bert("BertForTokenClassification"), unpadded, "classifier", 1e-9),
    # Llama normalises in float32 whatever its dtype.
    "llama-right": (llama, text("right"), "score", 1e-5),
    "llama-left": (llama, text("left"), "score", 1e-5),
    "vit": (vit, pixels, "classifier", 1e-9),
    "timm-resnet": (timm_resnet, images, "fc", 1e-9),
}


def built(make):
    torch.manual_seed(0)
    return shaken(make().double())


def under(model, prefix):
    return [name for name, _ in model.named_parameters() if name.startswith(prefix)]


def batches(inputs):
    return [(inputs(*sizes), None) for sizes in ((3, 6), (3, 4), (1, 5))]


@pytest.mark.parametrize("params", ["all", "last_layer"])
@pytest.mark.parametrize("name", MODELS)
def test_linearize_and_fit_match_dense(name, params):
    make, inputs, head, tolerance = MODELS[name]
    model = built(make)
    names = under(model, head) if params == "last_layer" else None
    J = assert_matches_dense(model, inputs(4, 4), params, names, tolerance)
    assert choices(J)["self_check"] == ["autograd"]
    assert choices(J)["schedule"] in ([["features"]] if names else [["separated"], ["streamed"]])
    pairs = batches(inputs)
    data = [x for x, _ in pairs]
    assert_fits_as_dense(model, pairs, params, names, data=data, tolerance=tolerance)


@pytest.mark.parametrize("schedule", ["rows", "factored", "streamed"])
@pytest.mark.parametrize("name", ["gpt2-left", "bert-right", "llama-left", "vit", "timm-resnet"])
def test_each_schedule_in_float32(name, schedule):
    make, inputs, *_ = MODELS[name]
    with forced(schedule):
        J = assert_matches_dense(built(make).float(), inputs(3, 5), tolerance=1e-4)
    assert choices(J)["schedule"] == ["streamed" if schedule == "streamed" else "separated"]


def test_tokenizer_output_with_labels_is_split_into_batches():
    model, whole = built(bert), text("right")(5, 6)
    whole["labels"] = torch.tensor([0, 1, 2, 1, 0])
    pairs = [({k: v[at : at + 2] for k, v in whole.items()}, None) for at in (0, 2, 4)]
    posterior = assert_fits_as_dense(
        model, pairs, "last_layer", under(model, "classifier"), data=whole, batch_size=2
    )
    as_lists = transformers.BatchEncoding({key: value.tolist() for key, value in whole.items()})
    assert torch.equal(posterior.predict(as_lists).samples, posterior.predict(whole).samples)


def test_a_language_model_head_that_is_named_brings_its_tied_embedding():
    model = built(lambda: gpt2("GPT2LMHeadModel"))
    pairs = [(unpadded(2, 3), None) for _ in range(2)]
    posterior = assert_fits_as_dense(model, pairs, "lm_head.weight", ["transformer.wte.weight"])
    assert_close(posterior.predict(pairs).probs.sum(2), torch.ones(4, 3).double(), 1e-12)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_left_on():
    model = built(gpt2).train()
    model.gradient_checkpointing_enable()
    assert_matches_dense(model, text("right")(3, 5))


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("make, targets", [(bert, ["query", "value"]), (gpt2, ["c_attn"])])
def test_lora(make, targets, trained):
    config = peft.LoraConfig(
        task_type="SEQ_CLS",
        r=2,
        target_modules=targets,
        lora_dropout=0.1,
        fan_in_fan_out=make is gpt2,
    )
    model = peft.get_peft_model(built(make), config).double()
    if trained:
        shaken(model)
    assert all(p.any() == trained for name, p in model.named_parameters() if "lora_B" in name)
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    head = [name for name in names if "modules_to_save" in name]
    for params, chosen in (("trainable", names), ("last_layer", head)):
        assert_matches_dense(model, text("left")(3, 5), params, chosen)
        assert_fits_as_dense(model, batches(text("right")), params, chosen)
    assert names == [name for name, p in model.named_parameters() if p.requires_grad]


@pytest.fixture(scope="module")
def resnet():
    """The smallest that torchvision builds: five million parameters."""
    block = torchvision.models.resnet.BasicBlock
    return built(lambda: torchvision.models.ResNet(block, [1, 1, 1, 1], num_classes=2))


def test_torchvision_resnet(resnet):
    """Products with single vectors, since each of them is large."""
    x = images(1, None)
    output, dense = dense_jacobian(resnet, x)
    assert_close(fastlin.linearize(resnet, x).vjp(torch.eye(2)[:, None]), dense, 1e-9)
    sgd = fastlin.SGD(momentum=0, epochs=1)
    posterior = fastlin.fit(resnet, x, "classification", params="all", samples=2, solver=sgd)
    start = prior(2, dense.shape[1])
    expected = start - posterior.report.lr / 2 * (start @ dense.T) @ dense
    assert_close(offsets_of(posterior) - start, expected - start, 1e-9)
    assert_close(posterior.predict(x).samples - output, (expected @ dense.T)[:, None], 1e-9)


def test_torchvision_resnet_last_layer(resnet):
    names = ["fc.weight", "fc.bias"]
    J = assert_matches_dense(resnet, images(3, 0), "last_layer", names)
    assert choices(J)["schedule"] == ["features"]
    assert_fits_as_dense(resnet, batches(images), "last_layer", names)


def test_the_attention_back_end_that_the_caller_chose_is_kept():
    with sdpa_kernel(SDPBackend.MATH):
        assert_matches_dense(built(bert), text("right")(3, 5))
        assert not torch.backends.cuda.flash_sdp_enabled()
