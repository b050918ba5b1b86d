"""Merges LoRA adapters into a GPT-2, loads the export in transformers, and compares the logits.

    python -m benchmarks.gpt2_export [--adapter runs/finetune/adapter.safetensors] [--out DIR]

It needs torch and transformers. Without --adapter it draws random adapters.
"""

import argparse
import tempfile

import jax
import numpy as np
import torch
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict
from transformers import AutoModelForCausalLM

from flax_extra.model import load_pretrained
from flax_extra.weights import load_weights

TOLERANCE = 1e-4  # Of the largest logit.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", metavar="NAME_OR_FOLDER")
    parser.add_argument("--adapter", metavar="FILE", help="what flax-extra demo finetune wrote")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--out", metavar="DIR", help="where to keep the merged model")
    args = parser.parse_args()

    model, variables = load_pretrained(args.model, lora_rank=args.lora_rank)
    params = flatten_dict(nn.unbox(variables["params"]), sep="/")
    adapters = {path: leaf for path, leaf in params.items() if "lora_" in path}
    random = np.random.default_rng(0)
    if args.adapter:
        adapters = load_weights(args.adapter, like=adapters)
    else:
        adapters = jax.tree.map(lambda x: 0.05 * random.standard_normal(x.shape, x.dtype), adapters)
    tuned = {"params": unflatten_dict(params | adapters, sep="/")}

    tokens = random.integers(model.vocab_size, size=(1, min(128, model.max_length)))
    with jax.default_matmul_precision("highest"):
        before, ours = (np.asarray(jax.jit(model.apply)(v, tokens)) for v in (variables, tuned))
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        model.export(args.out or temporary, tuned)
        loaded = AutoModelForCausalLM.from_pretrained(args.out or temporary)
        theirs = loaded(torch.tensor(tokens)).logits.numpy()

    difference, largest = np.abs(ours - theirs).max(), np.abs(ours).max()
    print(f"The largest logit is {largest:.3g}.")
    print(f"The adapters move a logit by up to {np.abs(ours - before).max():.3g}.")
    print(f"transformers differs from flax_extra by up to {difference:.3g}.")
    if not difference <= TOLERANCE * largest:
        raise SystemExit(f"That is more than {TOLERANCE:g} of the largest logit.")


if __name__ == "__main__":
    main()
