"""The CPU's autocast widens the ops of its own fp32 list, and no others

Its lists are not CUDA's: transforms, linear algebra and some pooling run in fp32, while softmax,
norms and sums follow their inputs.
"""

from collections.abc import Callable

import torch

from ampsuite.case import Case, Invariant, Run, needs

F = torch.nn.functional
Ops = dict[str, Callable[[torch.Tensor], torch.Tensor]]

# Each takes a symmetric, positive definite 4 by 4 matrix with entries between 0 and 1.
NARROWED: Ops = {
    "conv1d, padded": lambda m: F.conv1d(m[None], m[..., None], padding="same"),
    "conv2d, padded": lambda m: F.conv2d(m[None], m[None, None, :3, :3], padding="same"),
    "conv_transpose2d": lambda m: F.conv_transpose2d(m[None], m[None, None]),
    "conv_transpose3d": lambda m: F.conv_transpose3d(m[None, None], m[None, None, None]),
    "vecdot": lambda m: torch.linalg.vecdot(m, m),
}
WIDENED: Ops = {
    "adaptive_avg_pool3d": lambda m: F.adaptive_avg_pool3d(m[None, None], 1),
    "avg_pool3d": lambda m: F.avg_pool3d(m[None, None], 1),
    "binary_cross_entropy": lambda m: F.binary_cross_entropy(m, m),
    "cholesky": torch.linalg.cholesky,
    "ctc_loss": lambda m: F.ctc_loss(
        m[:, None], torch.ones(1, 1).long(), *torch.tensor([[4], [1]])
    ),
    "eigvalsh": torch.linalg.eigvalsh,
    "fft": lambda m: torch.fft.fft(m).real,
    "grid_sample": lambda m: F.grid_sample(m[None, None], m.view(1, 2, 4, 2), align_corners=True),
    "inv": torch.linalg.inv,
    "irfft": torch.fft.irfft,
    "max_pool3d": lambda m: F.max_pool3d(m[None, None], 1),
    "nll_loss2d": lambda m: F.nll_loss(m.view(1, 4, 2, 2), torch.ones(1, 2, 2).long()),
    "pinverse": torch.pinverse,
    "polar": lambda m: torch.polar(m, m).real,
    "prod along a dimension": lambda m: m.prod(0),
    "qr": lambda m: torch.linalg.qr(m)[0],
    "quantile": lambda m: m.quantile(0.5),
    "reflection_pad": lambda m: F.pad(m[None], (1, 1), "reflect"),
    "replication_pad": lambda m: F.pad(m[None], (1, 1), "replicate"),
    "rfft2": lambda m: torch.fft.rfft2(m).real,
    "solve": lambda m: torch.linalg.solve(m, m),
    "stft": lambda m: torch.stft(m.flatten(), 4, window=m[0], return_complex=True).real,
    "svdvals": torch.linalg.svdvals,
    "trace": torch.trace,
}
UNLISTED: Ops = {
    "batch_norm": lambda m: F.batch_norm(m, None, None, training=True),
    "cumsum": lambda m: m.cumsum(0),
    "embedding": lambda m: F.embedding(torch.arange(4), m),
    "exp": torch.exp,
    "gelu": F.gelu,
    "group_norm": lambda m: F.group_norm(m, 2),
    "layer_norm": lambda m: F.layer_norm(m, [4]),
    "log": torch.log,
    "log_softmax": lambda m: m.log_softmax(0),
    "mean": torch.mean,
    "norm": torch.linalg.vector_norm,
    "pow": lambda m: m**2,
    "softmax": lambda m: m.softmax(0),
    "sum": torch.sum,
}


def lists(run: Run) -> None:
    matrix = torch.eye(4) / 2 + 0.125
    for narrow in (torch.float16, torch.bfloat16):
        for given in (torch.float32, narrow):
            for ops, expected in ((NARROWED, narrow), (WIDENED, torch.float32), (UNLISTED, given)):
                with run.autocast(narrow):
                    got = {name: op(matrix.to(given)).dtype for name, op in ops.items()}
                wrong = {name: dtype for name, dtype in got.items() if dtype is not expected}
                run.check(f"ops that do not turn {given} into {expected}", wrong, {})


CASE = Case(
    Invariant("lists", lists, needs=[needs.cpu, needs.torch_from("2.3", "these lists")]),
    sources=["https://docs.pytorch.org/docs/stable/amp.html"],
)
