"""Write the small .pt2 archives that the importer's unit tests read.

    python python/tools/pt2_fixtures.py datasets/fixtures

Each model has one 8 x 8 linear layer, and an input of 4 x 8 with a dynamic first axis.
"""

import io
import json
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan
from torch._higher_order_ops.while_loop import while_loop
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


class Model(torch.nn.Module):
    def __init__(self, program: Callable[[Any, Tensor], Any]) -> None:
        super().__init__()
        self.program = program
        self.block = torch.nn.Sequential(torch.nn.Linear(8, 8))
        self.tied = torch.nn.Linear(8, 8, bias=False)
        self.tied.weight = self.block[0].weight
        self.frozen = torch.nn.Parameter(torch.ones(8), requires_grad=False)
        self.norm = torch.nn.BatchNorm1d(8, affine=False)

    def forward(self, x: Tensor) -> Any:
        return self.program(self, x)


def views(model: Any, x: Tensor) -> Any:
    y = model.block(x).to(torch.float32).relu_()
    y[:, 0] = x[:, 1]
    heads = y.view(1, -1, 2, 4).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    return (
        mixed.transpose(1, 2).reshape(-1, 8),
        y.t().flatten(),
        y[:, ::2].contiguous(),
        model.frozen.expand(x.shape[0], 8),
        functional.dropout(y, 0.0),
        functional.dropout(y, 0.5),
        y.masked_fill(x > 0, 0.0).detach(),
    )


def wrappers(model: Any, x: Tensor) -> Any:
    with torch.no_grad():
        y = model.block(x)
    with torch.autocast("cpu", torch.bfloat16):
        return model.block(y)


def branches(model: Any, x: Tensor) -> Any:
    by_size = torch.cond(x.shape[0] > 5, lambda x: model.block(x), lambda x: x.sin(), (x,))
    return torch.cond(x.sum() > 0, lambda x: x.cos(), lambda x: model.block(x), (by_size,))


def loops(model: Any, x: Tensor) -> Any:
    _, y = while_loop(lambda i, _: i < 5, lambda i, x: (i + 1, model.block(x)), (torch.tensor(2), x))
    return y, scan(lambda state, row: (model.block(state) + row, state * 2), torch.zeros(8), x)


def data_sizes(model: Any, x: Tensor) -> Any:
    kept = model.block(x[x[:, 0] > 0])
    return kept, kept.sum(0), torch.zeros((x > 1).sum().item())


def core(model: Any, x: Tensor) -> Any:
    return model.norm(model.block(x))


def products(model: Any, x: Tensor) -> Any:
    left = model.block(x).view(-1, 2, 2, 2)
    return left @ x.view(-1, 1, 2, 4), left @ x[0].view(1, 1, 2, 4), left.transpose(1, 2) @ left


def layouts(model: Any, x: Tensor) -> Any:
    heads = x.view(1, -1, 2, 4).transpose(1, 2)
    # As on the meta device, tracing records the layout of unfused attention.
    with sdpa_kernel(SDPBackend.MATH):
        mixed = functional.scaled_dot_product_attention(heads, heads, heads).reshape(1, 2, -1, 4)
    rows = torch.stack([x, x], 1)
    return mixed.transpose(1, 2).contiguous(), model.block(rows), model.block(rows.transpose(0, 1))


def held(model: Any, x: Tensor) -> Any:
    doubled = x * 2
    return model.block(torch.stack([doubled, x], 1).transpose(0, 1)), doubled.new_zeros(1)


def core_attention(model: Any, x: Tensor) -> Any:
    heads = model.block(x).view(1, -1, 2, 4).transpose(1, 2)
    return functional.scaled_dot_product_attention(heads, heads, heads)


def without_annotations(value: dict[str, Any]) -> dict[str, Any]:
    """Stack traces hold the paths of the machine that exported."""
    return {key: item for key, item in value.items() if key not in ("stack_trace", "from_node", "source_fn_stack")}


def save(program: torch.export.ExportedProgram, path: Path) -> None:
    whole = io.BytesIO()
    torch.export.save(program, whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if "/models/" in name:
                data = json.dumps(json.loads(data, object_hook=without_annotations)).encode()
            if "/models/" in name or "/constants/" in name:
                target.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)


def main(folder: Path) -> None:
    for program in (views, wrappers, branches, loops, data_sizes, core, products, layouts, held, core_attention):
        size = 2 * torch.export.Dim("half", max=32) if program is core else torch.export.Dim.DYNAMIC
        exported = torch.export.export(Model(program), (torch.ones(4, 8),), dynamic_shapes=({0: size},))
        is_core = program in (core, core_attention)
        save(exported.run_decompositions() if is_core else exported, folder / f"{program.__name__}.pt2")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
