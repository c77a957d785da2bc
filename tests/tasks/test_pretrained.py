"""Folders of pretrained classifiers: whole, damaged, and asking for things that are never done."""

import json
import os
import shutil
import socket

import huggingface_hub
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers.integrations import hub_kernels

import tightmax as tm
from tightmax.cli import main
from tightmax.teaching.logits import image_logits, text_logits

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "fine", "film", "dull", "plot"]
PIECES = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *"afilmneĠ", "fi", "fil", "film", "Ġfilm"]
MERGES = [("f", "i"), ("fi", "l"), ("fil", "m"), ("Ġ", "film")]
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_labels": 3}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.5}
KERNEL = "kernels-community/example"
PHOTO = Image.new("RGB", (20, 10), "orange")


@pytest.fixture(autouse=True)
def attempts(monkeypatch):
    """Stands in for what unpickles, fetches kernels or uses the network. Expects no call."""
    made = []

    def forbid(owner, name):
        def record(*_, **__):
            made.append(name)
            raise RuntimeError(f"{name} was called")

        monkeypatch.setattr(owner, name, record)

    forbid(torch, "load")
    forbid(socket, "getaddrinfo")
    forbid(socket.socket, "connect")
    forbid(hub_kernels, "get_kernel")
    forbid(transformers.modeling_utils, "kernelize")
    forbid(transformers.modeling_utils, "lazy_import_flash_attention")
    yield
    assert made == []


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a model of each family, and the models."""
    root, t = tmp_path_factory.mktemp("models"), transformers
    torch.manual_seed(0)
    unigrams = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "▁a", "▁film")]
    tokenizers = {
        "bert": t.BertTokenizer({word: i for i, word in enumerate(WORDS)}),
        "roberta": t.RobertaTokenizer({piece: i for i, piece in enumerate(PIECES)}, MERGES),
        "deberta-v2": t.T5Tokenizer(unigrams, extra_ids=0),
    }
    models = {}
    for kind, tokenizer in tokenizers.items():
        more = {"relative_attention": True, "norm_rel_ebd": "layer_norm", "position_buckets": 4}
        more = more | {"pos_att_type": ["c2p"]} if kind == "deberta-v2" else {}
        config = t.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **SIZES, **more)
        models[kind] = t.AutoModelForSequenceClassification.from_config(config)
        tokenizer.save_pretrained(root / kind)
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    models["vit"] = t.ViTForImageClassification(t.ViTConfig(**vision))
    config = t.CLIPConfig(vision_config=vision, text_config=SIZES, num_labels=3)
    models["clip"] = t.CLIPForImageClassification(config)
    for kind, model in models.items():
        model.eval().save_pretrained(root / kind)
        if kind not in tokenizers:
            processor = {"image_processor_type": "ViTImageProcessor", "size": 8}
            edit(root / kind / "preprocessor_config.json", **processor)
    return root, models


@pytest.fixture
def copy(saved, tmp_path):
    return lambda kind="bert": shutil.copytree(saved[0] / kind, tmp_path / kind)


def edit(path, **changes):
    """None removes a key."""
    settings = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.write_text(
        json.dumps({k: v for k, v in settings.items() if changes.get(k, 0) is not None})
    )


def classify(folder, sentence="a film"):
    if folder.name in ("vit", "clip"):
        return image_logits(str(folder), PHOTO)
    return text_logits(str(folder), sentence)


def agrees(folder, saved):
    return classify(folder).scores.tolist() == classify(saved[0] / folder.name).scores.tolist()


@pytest.mark.parametrize("kind", ["bert", "roberta", "deberta-v2", "vit", "clip"])
def test_the_logits_are_those_of_the_saved_model(saved, copy, kind):
    folder, environment = copy(kind), dict(os.environ)
    if kind in ("vit", "clip"):
        inputs = transformers.AutoImageProcessor.from_pretrained(folder)(PHOTO, return_tensors="pt")
    else:
        inputs = transformers.AutoTokenizer.from_pretrained(folder)("a film", return_tensors="pt")
    expected = saved[1][kind](**inputs).logits[0].tolist()
    assert classify(folder).scores == pytest.approx(expected, abs=1e-5)
    assert dict(os.environ) == environment


@pytest.mark.parametrize("kind", ["bert", "roberta", "deberta-v2"])
@pytest.mark.parametrize("lost", ["tokenizer*", "tokenizer.json"])
def test_a_folder_without_a_vocabulary_certifies_nothing(copy, kind, lost, capsys):
    for path in (folder := copy(kind)).glob(lost):
        path.unlink()
    assert main(["radius", str(folder), "a film"]) == 2
    out, err = capsys.readouterr()
    assert out == "" and "no tokenizer files" in err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (WORDS, None),
        (WORDS[:8], "only 8 of the model's 10"),
        ([*WORDS, "b", "c"], "12 tokens, but the model 10"),
    ],
)
def test_the_vocabulary_must_fit_the_model(saved, copy, words, cause):
    ((folder := copy()) / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(words))
    if cause is None:
        assert agrees(folder, saved)
    else:
        with pytest.raises(tm.InputError, match=cause):
            classify(folder)


@pytest.mark.parametrize("merges", [4, 2, 0])
def test_byte_pairs_need_all_their_merges(saved, copy, merges):
    ((folder := copy("roberta")) / "tokenizer.json").unlink()
    edit(folder / "vocab.json", **{piece: i for i, piece in enumerate(PIECES)})
    if merges:
        (folder / "merges.txt").write_text("\n".join(map(" ".join, MERGES[:merges])))
    if merges == len(MERGES):
        assert agrees(folder, saved)
    else:
        with pytest.raises(tm.InputError, match="merges"):
            classify(folder)


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_a_sentence_needs_a_known_word(saved, kind, capsys):
    assert main(["radius", str(saved[0] / kind), "xyz zzz"]) == 2
    assert "no word of the sentence" in capsys.readouterr().err
    assert len(classify(saved[0] / kind, "xyz film").scores) == 3


def test_a_token_without_an_embedding_is_named(copy):
    edit((folder := copy()) / "tokenizer_config.json", extra_special_tokens=["<new>"])
    with pytest.raises(tm.InputError, match="no embedding for the token '<new>'"):
        classify(folder, "a <new> film")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3}, "lacks bert.encoder.layer.2"),
        ({"num_hidden_layers": 1}, "more layers than config.json says"),
        ({"intermediate_size": 16}, r"has shape \[8\], but config.json asks for \[16\]"),
        ({"id2label": dict(enumerate("abcde"))}, "fits no 3 outputs"),
        ({"transformers_weights": "x.bin"}, "only from its own safetensors"),
        ({"transformers_weights": "adapter_model.bin"}, "only from its own safetensors"),
        ({"transformers_weights": "../x.safetensors"}, "only from its own safetensors"),
        ({"quantization_config": {"quant_method": "eetq"}}, "quantization_config"),
        ({"per_layer_config": {"0": {"_attn_implementation": KERNEL}}}, "per_layer_config"),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "outside"),
        ({"model_type": "yoso"}, "outside"),
        ({"model_type": "vit"}, "cannot classify"),
        ({"model_type": "gemma3", "vision_config": {"model_type": "timm_wrapper"}}, "another type"),
        ({"tokenizer_class": "AutoModel"}, "no plain tokenizer"),
    ],
)
def test_settings_that_do_not_describe_the_weights_are_refused(copy, changes, cause):
    edit((folder := copy()) / "config.json", **changes)
    torch.save({}, folder / "adapter_model.bin")
    with pytest.raises(tm.InputError, match=cause):
        classify(folder)


@pytest.mark.parametrize(
    ("kind", "file", "content", "cause"),
    [
        ("bert", "adapter_config.json", {"base_model_name_or_path": "a/b"}, "adapter"),
        ("bert", "tokenizer_config.json", {"tokenizer_class": "BertModel"}, "no plain tokenizer"),
        ("bert", "tokenizer_config.json", {"tokenizer_class": "RagTokenizer"}, "no plain"),
        ("vit", "preprocessor_config.json", {"image_processor_type": "AutoModel"}, "not that of"),
        (
            "vit",
            "processor_config.json",
            {"image_processor": {"image_processor_type": "OneFormerImageProcessor"}},
            "not that of",
        ),
    ],
)
def test_files_that_would_load_something_else_are_refused(copy, kind, file, content, cause):
    edit((folder := copy(kind)) / file, **content)
    with pytest.raises(tm.InputError, match=cause):
        classify(folder)


@pytest.mark.parametrize("kind", ["bert", "clip"])
def test_settings_that_name_code_have_no_effect(saved, copy, kind, tmp_path):
    ((folder := copy(kind)) / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = "Config", "ModelForSequenceClassification", "ImageProcessor"
    named = {"auto_map": {f"Auto{name}": "mine.Mine" for name in classes}}
    edit(folder / "preprocessor_config.json", **named)
    for key in ("attn", "_attn", "experts", "_experts"):
        named |= {f"{key}_implementation": KERNEL, f"{key}_implementation_internal": KERNEL}
    named |= {"fusion_config": {"a": True}, "kernel_config": {"a": KERNEL}, "use_kernels": True}
    stored = json.loads((folder / "config.json").read_text())
    parts = {key: stored[key] | named for key in ("vision_config",) if key in stored}
    edit(folder / "config.json", **named, **parts, vision_config_dict=named)
    named = {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}, "trust_remote_code": True}
    named |= {"gguf_file": "x.gguf", "init_inputs": ["x"], "name_or_path": "a/b"}
    edit(folder / "tokenizer_config.json", **named)
    edit(folder / "special_tokens_map.json", tokenizer_file="elsewhere", local_files_only=False)
    assert agrees(folder, saved) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("ending", ["safetensors", "bin"])
def test_shards_must_be_safetensors(saved, copy, ending):
    weights = load_file((folder := copy()) / "model.safetensors")
    files = {name: "a.safetensors" if "bias" in name else f"b.{ending}" for name in weights}
    for file in set(files.values()):
        save = torch.save if file.endswith("bin") else save_file
        save({name: x for name, x in weights.items() if files[name] == file}, folder / file)
    edit(folder / "model.safetensors.index.json", weight_map=files, metadata={})
    (folder / "model.safetensors").unlink()
    if ending == "safetensors":
        assert agrees(folder, saved)
    else:
        with pytest.raises(tm.InputError, match=r"not 'b\.bin'"):
            classify(folder)


def test_a_hub_name_is_downloaded_only_if_files_are_missing(saved, tmp_path, monkeypatch):
    calls = []

    def download(name, local_files_only, **_):
        calls.append(local_files_only)
        return str(tmp_path if name == "some/part" and local_files_only else saved[0] / "bert")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for name in ("some/whole", "some/part"):
        assert len(text_logits(name, "a film").scores) == 3
    assert calls == [True, True, False]


@pytest.mark.parametrize(
    ("id2label", "label2id", "names"),
    [
        ({"3": "c", "1": "a", "2": "b"}, None, "a b c"),
        ({"0": "a", "10": "c", "2": "b"}, None, "a b c"),
        ({"0": "a", "2": "c"}, None, "a LABEL_1 c"),
        ({"1": "a", "3": "c"}, None, "a LABEL_1 c"),
        (None, {"c": 3, "a": 1, "b": 2}, "a b c"),
        (None, None, "LABEL_0 LABEL_1 LABEL_2"),
    ],
)
def test_each_output_has_its_name(saved, copy, id2label, label2id, names):
    edit((folder := copy()) / "config.json", id2label=id2label, label2id=label2id)
    assert classify(folder).labels == tuple(names.split()) and agrees(folder, saved)


@pytest.mark.parametrize("kind", ["bert", "vit"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_keeps_its_stored_type(saved, copy, kind, dtype):
    path = (folder := copy(kind)) / "model.safetensors"  # its config.json still says float32
    save_file({name: x.to(dtype) for name, x in load_file(path).items()}, path)
    logits = torch.tensor(classify(folder).scores)
    assert logits.equal(logits.to(dtype).double())
    assert logits.tolist() == pytest.approx(classify(saved[0] / kind).scores, abs=0.1)
