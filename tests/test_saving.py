"""What saving a model over another, or under a new head, keeps and drops."""

import tiny

from mirada.checkpoints import Checkpoint


def test_overwriting_removes_the_old_weights_and_not_a_users_copies(llama, tmp_path):
    old = {"pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "model.safetensors.index.json"}
    copies = {"model.safetensors.bak", "pytorch_model.bin.old", "pytorch_model_epoch3.bin"}
    for name in old | copies:
        (tmp_path / name).write_text("mine")
    llama.save(tmp_path, overwrite=True)
    assert {file.name for file in tmp_path.iterdir()} & (old | copies) == copies


def test_a_new_head_keeps_nothing_of_sentence_transformers(saved, tmp_path):
    activation = {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}
    activation |= {"sbert_ce_default_activation_function": "torch.nn.Identity"}
    folder = tiny.edited(saved("bert-sequence")[0], tmp_path / "ranker", "config.json", **activation)
    (folder / "2_LayerNorm").mkdir()
    (folder / "2_LayerNorm" / "config.json").write_text("{}")
    checkpoint = Checkpoint(folder)
    assert "2_LayerNorm/config.json" in checkpoint.files
    checkpoint.change_head({"id2label": {"0": "no", "1": "yes"}})
    assert "2_LayerNorm/config.json" not in checkpoint.files and not activation.keys() & checkpoint.config.values.keys()
