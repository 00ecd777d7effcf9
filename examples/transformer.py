"""Rewrite a narrow BERT, unchanged from Hugging Face, and see a wide GPT-2 left alone.

With --train it times BERT's training step instead: bf16 autocast, dropout, the backward and Adam.
Needs transformers. With no GPU it prints the plans predicted for an H100, and checks BERT on the CPU.
"""

import copy
import dataclasses
from functools import partial
from pathlib import Path

import huggingface_hub
import torch
import transformers
from common import DEVICE, GPU, arguments, microseconds, positive, relative_error, save, seconds

import mlpfuse

TARGET = {} if GPU else {"gpu": "h100"}


def load_bert(name):
    """The pretrained model if it can be had, else the same architecture with random weights."""
    try:
        cached = Path(name).is_dir() or huggingface_hub.try_to_load_from_cache(name, "model.safetensors")
        if not cached:  # Offline, this fails at once where a download would keep retrying.
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=3)
        model = transformers.BertModel.from_pretrained(name, local_files_only=bool(cached))
        return model, f"pretrained {name}"
    except Exception as error:
        config = transformers.BertConfig(
            hidden_size=128, intermediate_size=512, num_hidden_layers=2, num_attention_heads=2
        )
        why = f"{name} did not load ({type(error).__name__})"
        return transformers.BertModel(config), f"random weights from its config, as {why}"


def tokens(model, batch, length):
    return torch.randint(model.config.vocab_size, (batch, length), device=DEVICE)


def narrow(options):
    original, weights = load_bert(options.model)
    original = original.eval().to(DEVICE, torch.half)
    ids = tokens(original, options.batch, options.length)
    config = original.config
    print(f"BERT, width {config.hidden_size}, {config.num_hidden_layers} layers, fp16: {weights}")

    model = mlpfuse.optimize(copy.deepcopy(original), force=not GPU)

    sample = ids if GPU else ids[:1, :16]
    exact = copy.deepcopy(original).double()(sample).last_hidden_state
    variants = {"eager": original, "mlpfuse": model}
    errors = {name: relative_error(one(sample).last_hidden_state, exact) for name, one in variants.items()}
    plan = mlpfuse.explain(original, (ids,), **TARGET)
    print(f"The plan for {options.batch} x {options.length} tokens:\n{plan}")
    ran = [chain.backend for chain in mlpfuse.activity(model).chains]
    print(f"Ran on {', '.join(ran)}.")
    print("Error against float64: {mlpfuse:.1e} (eager: {eager:.1e})".format(**errors))
    figures = {"weights": weights, "plan": plan.to_dict(), "ran": ran, "errors": errors}
    if not GPU:
        return figures

    for name, backend in {"compile": "inductor", "compile + mlpfuse": "mlpfuse"}.items():
        if not options.no_compile:
            try:
                compiled = torch.compile(copy.deepcopy(original), backend=backend)
                errors[name] = relative_error(compiled(ids).last_hidden_state, exact)
                variants[name] = compiled
            except Exception as error:
                print(f"{name} failed: {error}")
    us = microseconds({name: partial(one, ids) for name, one in variants.items()}, rounds=11)
    for name, time in us.items():
        print(f"{name:>18}: {time:7.0f} us  {us['eager'] / time:.2f}x eager  error {errors[name]:.1e}")
    return figures | {"us": us}


def training(options):
    original, weights = load_bert(options.model)
    original = original.train().to(DEVICE)
    ids = tokens(original, *((options.batch, options.length) if GPU else (1, 16)))
    target = torch.randn(*ids.shape, original.config.hidden_size, device=DEVICE)
    print(f"BERT in training on {len(ids)} x {ids.shape[1]} tokens: {weights}")

    def backward(model):
        model.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            loss = (model(ids).last_hidden_state - target).square().mean()
        loss.backward()

    def gradients(model):
        torch.manual_seed(0)  # Fused dropout draws the original's masks.
        backward(model)
        return torch.cat([param.grad.flatten() for param in model.encoder.parameters()])

    def step_of(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
        return lambda: (backward(model), optimizer.step())

    def optimized():
        return mlpfuse.optimize(copy.deepcopy(original), force=not GPU)

    variants = {"eager": original, "mlpfuse": optimized()}
    difference = relative_error(gradients(variants["mlpfuse"]), gradients(original))
    print(report := mlpfuse.activity(variants["mlpfuse"]))
    print(f"With one seed, the gradients differ from eager's by {difference:.1e}.")
    figures = {"weights": weights, "ran": [one.backend for one in report.chains], "difference": difference}
    if not GPU:
        return figures

    if not options.no_compile:
        variants["compile"] = torch.compile(copy.deepcopy(original))
        variants["compile + mlpfuse"] = torch.compile(optimized())
    us = microseconds({name: step_of(model) for name, model in variants.items()}, rounds=11)
    for name, time in us.items():
        print(f"{name:>18}: {time:7.0f} us  {us['eager'] / time:.2f}x eager")
    return figures | {"us": us}


def wide():
    config = transformers.GPT2Config(
        n_layer=12 if GPU else 1, vocab_size=50257 if GPU else 256, use_cache=False
    )
    with DEVICE:
        original = transformers.GPT2Model(config).eval().to(torch.half if GPU else torch.float)
    plan = mlpfuse.explain(
        original, (tokens(original, 8, 512) if GPU else tokens(original, 1, 64),), **TARGET
    )
    print(f"\nGPT-2, width {config.n_embd}, random weights. The first of {len(plan.chains)} equal chains:")
    print(dataclasses.replace(plan, chains=plan.chains[:1]))
    figures = {"plan": plan.to_dict(), "timings": []}
    if not GPU:
        return figures

    model = mlpfuse.optimize(copy.deepcopy(original))
    for shape in ((8, 512), (1, 16)):  # One waits for the GPU, the other for the host.
        ids = tokens(original, *shape)
        original(ids)
        first = seconds(partial(model, ids)) - seconds(partial(original, ids))
        same = torch.equal(model(ids).last_hidden_state, original(ids).last_hidden_state)
        us = microseconds({"eager": partial(original, ids), "mlpfuse": partial(model, ids)}, rounds=41)
        print(
            f"{shape[0]} x {shape[1]} tokens: eager {us['eager']:.0f} us, optimized {us['mlpfuse']:.0f} us "
            f"({us['mlpfuse'] / us['eager'] - 1:+.1%}), first call {first:+.2f} s, same bits: {same}"
        )
        figures["timings"].append({"shape": shape, "us": us, "first_call_extra_s": first, "same_bits": same})
    return figures


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument(
        "--model", default="google/bert_uncased_L-2_H-128_A-2", help="a BERT's name or folder"
    )
    parser.add_argument("--batch", type=positive, default=1024 if GPU else 32)
    parser.add_argument("--length", type=positive, default=128)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--train", action="store_true", help="time a training step, and leave out GPT-2")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if options.train:
        save(options.out, "transformer", {"training": training(options)})
    else:
        with torch.no_grad():
            figures = save(options.out, "transformer", {"bert": narrow(options)})
            save(options.out, "transformer", figures | {"gpt2": wide()})
