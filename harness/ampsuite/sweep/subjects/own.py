"""Samples of what real models use and torch's tables lack."""

from ampsuite.compat.script_lines import ADDMM_ACTIVATION, FOREACH, GROUPED_MM
from ampsuite.sweep.subjects.model import (
    Operand,
    Origin,
    Sample,
    Subject,
    as_is,
    call,
    fixed,
    layer,
    x,
)


def op(name: str, *samples: Sample) -> Subject:
    return Subject(f"torch.{name}", Origin.OP, samples)


def nn(name: str, *samples: Sample) -> Subject:
    return Subject(f"torch.nn.{name}", Origin.LAYER, samples)


def _simple(name: str, arguments: str, *operands: Operand) -> Subject:
    return nn(name, layer(f"torch.nn.{name}({arguments})", *operands))


_QKV = (x(2, 2, 8, 16),) * 3
_SDPA = "F.scaled_dot_product_attention"
_FLEX = "from torch.nn.attention.flex_attention import flex_attention, create_block_mask"
_TOKENS = x(2, 5, 8)
_PADDING = as_is("torch.tensor([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]]).bool()")
_CAUSAL = fixed('torch.full((5, 5), float("-inf")).triu(1)')
_HEADS = "torch.nn.MultiheadAttention(8, 2, batch_first=True)"
_ENCODER = "torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True{})"
_CHANNELS_LAST = Operand("torch.randn(2, 8, 6, 6).to(memory_format=torch.channels_last)")
_IDS = as_is("torch.randint(10, (2, 5))")
_JAGGED = "torch.nested.nested_tensor_from_jagged({}, torch.tensor([0, 2, 6], device=DEVICE))"
_NESTED = "torch.nested.as_nested_tensor([a[:2], a[2:]])"

_ATTENTION = (
    op(
        "nn.functional.scaled_dot_product_attention",
        call(f"{_SDPA}(a, b, c, d)", *_QKV, fixed("torch.randn(8, 8)")),
        call(f"{_SDPA}(a, b, c, d)", *_QKV, x(2, 2, 8, 8)),
        call(f"{_SDPA}(a, b, c, d)", *_QKV, as_is("torch.ones(8, 8).tril().bool()")),
        call(f"{_SDPA}(a, b, c, is_causal=True)", *_QKV),
        call(f"{_SDPA}(a, b, c, enable_gqa=True)", x(2, 4, 8, 16), *_QKV[1:]),
        call(
            f"{_SDPA}(a, b, c, causal_lower_right(4, 8))",
            *(x(2, 2, 4, 16), *_QKV[1:]),
            prologue="from torch.nn.attention.bias import causal_lower_right",
        ),
    ),
    op(
        "nn.attention.flex_attention.flex_attention",
        # A CPU has no backward for it.
        call("flex_attention(a, b, c)", *[fixed("torch.randn(1, 2, 8, 16)")] * 3, prologue=_FLEX),
    ),
    nn(
        "MultiheadAttention",
        layer(_HEADS, _TOKENS, use="self.layer(a, a, a, need_weights=False)"),
        layer(_HEADS, _TOKENS, _CAUSAL, use="self.layer(a, a, a, attn_mask=b)"),
        layer(_HEADS, _TOKENS, _CAUSAL, use="self.layer(a, a, a, attn_mask=b, need_weights=False)"),
        layer(_HEADS, _TOKENS, _PADDING, use="self.layer(a, a, a, key_padding_mask=b)"),
        layer(_HEADS, _TOKENS, x(2, 7, 8), use="self.layer(a, b, b)"),
    ),
    nn(
        "TransformerEncoderLayer",
        layer(_ENCODER.format(", activation='gelu'"), _TOKENS),
        layer(_ENCODER.format(", norm_first=True"), _TOKENS, _CAUSAL),
    ),
    nn(
        "TransformerEncoder",
        layer(f"torch.nn.TransformerEncoder({_ENCODER.format('')}, 2)", _TOKENS),
        layer(
            f"torch.nn.TransformerEncoder({_ENCODER.format('')}, 2)",
            *(_TOKENS, _PADDING),
            use="self.layer(a, src_key_padding_mask=b)[:, :3]",
        ),
    ),
    _simple(
        "TransformerDecoder", "torch.nn.TransformerDecoderLayer(8, 2, 16, 0.0), 1", _TOKENS, _TOKENS
    ),
)

_OFFSETS = "torch.tensor([8, 16], dtype=torch.int32, device=DEVICE)"
_MATMULS = (
    op(
        "einsum",
        call('torch.einsum("bhqd,bhkd->bhqk", a, b)', *_QKV[:2]),
        call('torch.einsum("ij,jk,kl->il", a, b, c)', x(3, 4), x(4, 5), x(5, 3)),
        call('torch.einsum("i,j->ij", a, b)', x(3), x(4)),
    ),
    op("linalg.multi_dot", call("torch.linalg.multi_dot([a, b, c])", x(3, 4), x(4, 5), x(5, 3))),
    op("chain_matmul", call("torch.chain_matmul(a, b, c)", x(3, 4), x(4, 5), x(5, 3))),
    op("conv_tbc", call("torch.conv_tbc(a, b, c)", x(6, 2, 3), x(2, 3, 4), x(4))),
    Subject(
        ADDMM_ACTIVATION,
        Origin.OP,
        (
            call(
                f"{ADDMM_ACTIVATION}(a, b, c)",
                *map(fixed, ["torch.randn(4)", *["torch.randn(4, 4)"] * 2]),
            ),
        ),
    ),
    Subject(
        GROUPED_MM, Origin.OP, (call(f"{GROUPED_MM}(a, b, {_OFFSETS})", x(16, 16), x(2, 16, 16)),)
    ),
    op(
        "nn.functional.grouped_mm",
        call(f"F.grouped_mm(a, b, offs={_OFFSETS})", x(16, 16), x(2, 16, 16)),
    ),
    Subject(f"{FOREACH}_norm", Origin.OP, (call(f"{FOREACH}_norm([a, b])", x(4, 4), x(5)),)),
    op(
        "nn.functional.linear",
        call("F.linear(a, b, c)", x(4, 8), x(6, 8), x(6)),
        call("F.linear(a.transpose(0, 1), b, c)", _TOKENS, x(6, 8), x(6)),
    ),
)

_LAYOUTS = (
    op("sparse.mm", call("torch.sparse.mm(a.relu().to_sparse(), b)", x(4, 5), x(5, 3))),
    op("Tensor.to_sparse", call("a.relu().to_sparse() @ b", x(4, 5), x(5, 3))),
    op("Tensor.to_sparse_csr", call("a.relu().to_sparse_csr() @ b", x(4, 5), x(5, 3))),
    op(
        "nested.as_nested_tensor",
        call(f"F.linear({_NESTED}, b, c).to_padded_tensor(0.0)", x(6, 8), x(4, 8), x(4)),
        call(f"torch.bmm({_NESTED}, {_NESTED}.transpose(1, 2)).to_padded_tensor(0.0)", x(6, 8)),
    ),
    op(
        "nested.nested_tensor_from_jagged",
        call(f"F.linear({_JAGGED.format('a')}, b, c).values()", x(6, 8), x(4, 8), x(4)),
        call(f"({_JAGGED.format('a')} @ b).values()", x(6, 8), x(8, 4)),
        call(f"F.layer_norm({_JAGGED.format('a')}, (8,), b).values()", x(6, 8), x(8)),
        call(f"{_SDPA}(*[{_JAGGED.format('a')}.transpose(1, 2)] * 3).values()", x(6, 2, 8)),
    ),
    nn("Conv2d", layer("torch.nn.Conv2d(8, 8, 3, groups=2)", _CHANNELS_LAST)),
    nn("BatchNorm2d", layer("torch.nn.BatchNorm2d(8)", _CHANNELS_LAST)),
    nn("GroupNorm", layer("torch.nn.GroupNorm(2, 8)", _CHANNELS_LAST)),
    nn("AdaptiveAvgPool2d", layer("torch.nn.AdaptiveAvgPool2d(2)", _CHANNELS_LAST)),
    nn(
        "utils.rnn.pack_padded_sequence",
        layer(
            "torch.nn.LSTM(8, 4)",
            x(5, 2, 8),
            use="self.layer(torch.nn.utils.rnn.pack_padded_sequence(a, [5, 3]))[0].data",
        ),
    ),
    op(
        "nn.utils.rnn.pad_sequence",
        call("torch.nn.utils.rnn.pad_sequence([a, b])", x(3, 4), x(2, 4)),
    ),
)

_BLOCK = (
    "torch.nn.Sequential(torch.nn.GELU(), torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), "
    "torch.nn.Linear(16, 8))"
)
_LAYERS = (
    nn("Sequential", layer(_BLOCK, _TOKENS)),
    nn("Linear", layer("torch.nn.Linear(8, 6)", x(4, 8))),
    nn("LayerNorm", layer("torch.nn.LayerNorm(8)", _TOKENS)),
    _simple("PReLU", "", _TOKENS),
    _simple("RMSNorm", "8", _TOKENS),
    _simple("Bilinear", "8, 8, 4", _TOKENS, _TOKENS),
    *(_simple(name, "8, 4", _TOKENS) for name in ("RNN", "GRU", "LSTM")),
    *(_simple(name, "8, 4", x(2, 8)) for name in ("RNNCell", "GRUCell", "LSTMCell")),
    _simple("LazyLinear", "4", _TOKENS),
    _simple("SyncBatchNorm", "5", _TOKENS),
    _simple("Upsample", "scale_factor=2, mode='bilinear'", _CHANNELS_LAST),
    _simple("CosineSimilarity", "", _TOKENS, _TOKENS),
    _simple("TripletMarginLoss", "", x(4, 8), x(4, 8), x(4, 8)),
    _simple("AdaptiveLogSoftmaxWithLoss", "8, 10, [4], 2.0", x(6, 8), as_is("torch.arange(2, 8)")),
    nn(
        "EmbeddingBag",
        layer(
            "torch.nn.EmbeddingBag(10, 4, mode='sum')", x(2, 5), _IDS, use="self.layer(b, None, a)"
        ),
    ),
    *(
        nn(f"utils.{name}", layer(f"torch.nn.utils.{name}(torch.nn.Linear(8, 6))", _TOKENS))
        for name in (
            "weight_norm",
            "spectral_norm",
            "parametrizations.weight_norm",
            "parametrizations.spectral_norm",
            "parametrizations.orthogonal",
        )
    ),
    op("nn.functional.gumbel_softmax", call("F.gumbel_softmax(a)", x(4, 8))),
    op("nn.functional.affine_grid", call("F.affine_grid(a, [2, 1, 4, 4], False)", x(2, 2, 3))),
    op("nn.functional.fold", call("F.fold(a, (4, 4), 2)", x(1, 8, 9))),
    op("istft", call("torch.istft(torch.stft(a, 16, return_complex=True), 16)", x(64))),
    op(
        "distributions.Normal",
        call("torch.distributions.Normal(a, b.exp()).log_prob(c)", x(4), x(4), x(4)),
    ),
    op(
        "distributions.Categorical",
        call("torch.distributions.Categorical(logits=a).entropy()", x(4, 8)),
    ),
    op(
        "distributions.MultivariateNormal",
        call(
            "torch.distributions.MultivariateNormal(a, torch.diag(b.exp())).log_prob(c)",
            *(x(4), x(4), x(3, 4)),
        ),
    ),
)

# Long enough that a kernel which adds up in 16 bits stops counting.
_LONG = Operand("torch.rand(2, 4096)")
_PLANE = Operand("torch.rand(1, 2, 64, 64)")
LONG_SUMS = tuple(
    op(name, call(expression, operand))
    for name, expression, operand in [
        ("sum", "a.sum(1)", _LONG),
        ("mean", "a.T.contiguous().mean(0)", _LONG),
        ("var", "a.var(1)", _LONG),
        ("cumsum", "a.cumsum(1)", _LONG),
        ("logsumexp", "a.logsumexp(1)", _LONG),
        ("softmax", "a.softmax(1)", _LONG),
        ("linalg.vector_norm", "torch.linalg.vector_norm(a, dim=1)", _LONG),
        ("nn.functional.layer_norm", "F.layer_norm(a, (4096,))", _LONG),
        ("nn.functional.group_norm", "F.group_norm(a, 1)", _PLANE),
        ("nn.functional.instance_norm", "F.instance_norm(a)", _PLANE),
        ("nn.functional.avg_pool2d", "F.avg_pool2d(a, 64)", _PLANE),
        ("nn.functional.adaptive_avg_pool2d", "F.adaptive_avg_pool2d(a, 2)", _PLANE),
        ("nn.functional.interpolate", "F.interpolate(a, (64, 64), mode='bilinear')", x(1, 2, 2, 2)),
        ("nn.functional.interpolate", "F.interpolate(a, (64, 64))", x(1, 2, 2, 2)),
    ]
)

SUBJECTS = _ATTENTION + _MATMULS + _LAYOUTS + _LAYERS
