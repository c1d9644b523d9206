import sys

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from specialized_decode.cli import main

from ..models import VOCABULARY, make_model


@pytest.fixture
def command(monkeypatch, capsys, recwarn):
    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["specialized-decode", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return (stopped.value.code or 0, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A checkpoint whose words are w0, w1, ..., and whose chat template puts w7 in front."""
    path = tmp_path_factory.mktemp("my model")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template="w7 {{ messages[0].content }}"
    ).save_pretrained(path)
    make_model("llama", dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float32).save_pretrained(
        path
    )
    GenerationConfig(do_sample=True, num_beams=2).save_pretrained(path)
    return path
