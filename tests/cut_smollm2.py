"""Saves SmolLM2-135M-Instruct's first four layers and 8,192 tokens (38 MB): real weights for a GPU without a
network.

Usage: python -m tests.cut_smollm2 FOLDER, then pytest --checkpoint=FOLDER.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .models import SMOLLM2


def save_cut(folder):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    del model.model.layers[4:]
    model.config.num_hidden_layers = 4
    model.resize_token_embeddings(8192)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)


if __name__ == "__main__":
    save_cut(sys.argv[1])
