"""Drafters with random weights for the small models, and what other libraries draft with them."""

import copy
import json
import re

import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import save_file
from transformers import Qwen3Config

from .models import VOCABULARY, make_model

MASK = VOCABULARY - 1
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 16, "selector_top_k": 5}


def _randomize(module):
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 1:
            parameter.data.add_(0.2 * noise)
        else:
            parameter.data.copy_(noise * (0.5 if parameter.dim() == 3 else parameter.shape[-1] ** -0.5))
    return module.eval()


class Head(torch.nn.Module):
    """An MTP head of transformers' own layers, named as in Qwen's files."""

    def __init__(self, kind="hybrid", **fields):
        super().__init__()
        one = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
        stack = make_model(kind.replace("multimodal", "hybrid"), seed=1, **fields | one).model
        self.layers, self.norm, hidden = stack.layers, stack.norm, stack.config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = (
            _randomize(copy.deepcopy(stack.norm)) for _ in "ab"
        )
        self.pre_fc_norm_hidden.weight.data.neg_()
        self.fc = _randomize(torch.nn.Linear(2 * hidden, hidden, bias=False))

    def tensors(self, *, fused=False):
        """Qwen3.6 has its experts `fused`."""
        found = {f"mtp.{name}": each.clone() for name, each in self.state_dict().items()}
        for name in [] if fused else [name for name in found if re.search(r"experts\.\w+_proj$", name)]:
            module, _, role = name.rpartition(".")
            for index, own in enumerate(found.pop(name)):
                parts = own.chunk(2) if role == "gate_up_proj" else [own]
                for each, part in zip(role.split("_")[:-1], parts, strict=True):
                    found[f"{module}.{index}.{each}_proj.weight"] = part.clone()
        return found

    def attach(self, model, folder, **options):
        """Makes the folder, which gets this head alone, the model's checkpoint."""
        folder.mkdir(exist_ok=True)
        save_file(self.tensors(**options), folder / "mtp.safetensors")
        model.config.name_or_path = str(folder)
        return model

    @torch.no_grad()
    def drafts(self, model, tokens, ours):
        """What it drafts after `tokens`, and then after each of `ours`, at the positions of training."""
        stack, found, text = model.model, [], [*tokens]
        states = stack(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for token in ours:
            embedded = self.pre_fc_norm_embedding(stack.embed_tokens(torch.tensor([text[1:]])))
            hidden = self.fc(torch.cat([embedded, self.pre_fc_norm_hidden(states)], -1))
            positions = torch.arange(count := len(text) - 1)[None]
            positions = (
                positions.expand(3, 1, -1) if hasattr(stack.rotary_emb, "mrope_section") else positions
            )
            mask = torch.full((1, 1, count, count), -torch.inf).triu(1)
            turns = stack.rotary_emb(hidden, positions)
            last = self.norm(self.layers[0](hidden, position_embeddings=turns, attention_mask=mask))[:, -1:]
            found.append(int(model.lm_head(last).argmax()))
            states, text = torch.cat([states, last], 1), [*text, token]
        return found


class Block:
    """A drafter of the `dflash` package."""

    def __init__(self, model, *, second=False, own=(), **fields):
        target = model.config.get_text_config()
        sizes = {"intermediate_size": 88, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
        settings = {"mask_token_id": MASK, "target_layer_ids": [*range(target.num_hidden_layers - 1)]}
        self.config = Qwen3Config(
            vocab_size=VOCABULARY,
            hidden_size=target.hidden_size,
            num_hidden_layers=2,
            num_target_layers=target.num_hidden_layers,
            dflash_config=settings | (SECOND if second else {}) | dict(own),
            **sizes | {"block_size": 16} | fields,
        )
        self.module = _randomize((DFlash2DraftModel if second else DFlashDraftModel)(self.config))
        if second:
            self.module.candidate_selector.successor_codebook.weight.data *= 4

    def save(self, folder):
        """As published: with code that must not run, and codebooks without ".weight"."""
        folder.mkdir(exist_ok=True)
        tensors = self.module.state_dict()
        names = (name.replace("codebook.weight", "codebook") for name in tensors)
        save_file(dict(zip(names, tensors.values(), strict=True)), folder / "model.safetensors")
        fields = self.config.to_dict() | {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}
        (folder / "config.json").write_text(json.dumps(fields))
        (folder / "dflash.py").write_text("raise SystemExit('the drafter ran its code')")
        return folder

    @torch.no_grad()
    def drafts(self, model, tokens, ours):
        states = model(torch.tensor([tokens[:-1]]), output_hidden_states=True, use_cache=False).hidden_states
        block = torch.tensor([[tokens[-1], *[MASK] * len(ours)]])
        scale = self.config.dflash_config.get("input_embedding_scale", 1)
        hidden = self.module(
            target_hidden=extract_context_feature(states, self.module.target_layer_ids),
            noise_embedding=model.get_input_embeddings()(block) * scale,
            position_ids=torch.arange(len(tokens) + len(ours))[None],
        )[:, 1:]
        if isinstance(self.module, DFlash2DraftModel):
            return self.module.propose(hidden, block[:, 0], model.lm_head, 0)[0][0].tolist()
        return self.module.compute_logits(hidden, model.lm_head)[0].argmax(-1).tolist()


def few_words(model):
    """With four likely tokens, a drafter of random weights is often right."""
    rows = model.lm_head.weight.data
    rows[1:3] *= 3
    rows[3:5], rows[5:], rows[0] = -rows[1:3], 0, 0
    return model


def draft_option(model, way, folder, kind="hybrid", **fields):
    """Gives the model a drafter of that way, and `accelerate`'s option for it."""
    if way == "mtp":
        Head(kind, **fields).attach(model, folder)
        return "auto"
    return Block(model, second=way == "dflash2").save(folder)
