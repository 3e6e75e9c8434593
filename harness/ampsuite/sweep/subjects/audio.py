"""torchaudio's functional, transforms and models, at small sizes."""

from ampsuite.sweep.subjects.model import Operand, Origin, Subject, as_is, call, fixed, layer, x

_WAVE = Operand("torch.rand(2, 256) - 0.5")
_SHORT_WAVE = fixed("torch.rand(1, 32) - 0.5")  # for effects that loop over samples in Python
_POWER = Operand("torch.rand(2, 17, 12) + 0.1")
_FEATURES, _LENGTHS = x(2, 6, 8), as_is("torch.tensor([6, 4])")
_SPECTRUM = "torch.stft(a.float(), 32, return_complex=True)"
_MELS = "dict(n_fft=32, n_mels=6)"
_RNNT = (
    x(1, 3, 3, 4),
    as_is("torch.tensor([[1, 2]]).int()"),
    as_is("torch.tensor([3]).int()"),
    as_is("torch.tensor([2]).int()"),
)
_FILTER = fixed("torch.tensor([1.0, 0.25])"), fixed("torch.tensor([0.5, 0.25])")


def _function(name: str, arguments: str, *operands: Operand) -> Subject:
    name = f"torchaudio.functional.{name}"
    return Subject(name, Origin.OP, (call(f"{name}({arguments})", *(operands or [_WAVE])),))


def _transform(name: str, arguments: str, *operands: Operand, use: str = "") -> Subject:
    name = f"torchaudio.transforms.{name}"
    sample = layer(f"{name}({arguments})", *(operands or [_WAVE]), use=use)
    return Subject(name, Origin.LAYER, (sample,))


def _model(name: str, arguments: str, *operands: Operand, use: str = "") -> Subject:
    name = f"torchaudio.models.{name}"
    return Subject(name, Origin.MODEL, (layer(f"{name}({arguments})", *operands, use=use),))


_FUNCTIONS = (
    _function("lfilter", "a, b, c", _WAVE, *_FILTER),
    _function("filtfilt", "a, b, c", _WAVE, *_FILTER),
    _function("biquad", "a, 0.5, 0.25, 0.125, 1.0, 0.25, 0.125"),
    *(
        _function(f"{kind}_biquad", "a, 8000, 2000")
        for kind in ("lowpass", "highpass", "allpass", "band", "bandpass", "bandreject")
    ),
    _function("equalizer_biquad", "a, 8000, 2000, 3"),
    _function("resample", "a, 3, 2"),
    _function("convolve", "a, b", _WAVE, x(2, 8)),
    _function("fftconvolve", "a, b", _WAVE, x(2, 8)),
    _function("add_noise", "a, b, c", _WAVE, _WAVE, fixed("torch.tensor([3.0, 10.0])")),
    _function("preemphasis", "a"),
    _function("deemphasis", "a, 0.5"),
    _function("gain", "a, 3.0"),
    _function("contrast", "a"),
    _function("dcshift", "a, 0.25"),
    _function("overdrive", "a", _SHORT_WAVE),
    _function("compute_deltas", "a", _POWER),
    _function("amplitude_to_DB", "a, 10.0, 1e-10, 0.0", _POWER),
    _function("DB_to_amplitude", "a, 1.0, 0.5", _POWER),
    _function("sliding_window_cmn", "a, 4, 2", _FEATURES),
    _function("mu_law_encoding", "a, 256"),
    _function(
        "spectrogram", "a, 0, b, 32, 16, 32, 2.0, False", _WAVE, fixed("torch.hann_window(32)")
    ),
    _function("psd", _SPECTRUM),
    _function("rnnt_loss", "a, b, c, d", *_RNNT),
    _function(
        "frechet_distance",
        "a, torch.diag(b), c, torch.diag(b)",
        x(4),
        Operand("torch.rand(4) + 1"),
        x(4),
    ),
)

_TRANSFORMS = (
    _transform("Spectrogram", "32"),
    _transform("InverseSpectrogram", "32, hop_length=8", use=f"self.layer({_SPECTRUM})"),
    _transform("MelSpectrogram", f"**{_MELS}"),
    _transform("MelScale", "6, n_stft=17", _POWER),
    _transform("MFCC", f"n_mfcc=4, melkwargs={_MELS}"),
    _transform("LFCC", "n_filter=6, n_lfcc=4, speckwargs=dict(n_fft=32)"),
    _transform("AmplitudeToDB", "top_db=80", _POWER),
    _transform("GriffinLim", "32, 2, rand_init=False", _POWER),
    _transform("SpectralCentroid", "8000, 32"),
    _transform("Resample", "3, 2"),
    _transform("Speed", "10, 1.5"),
    _transform("TimeStretch", "8, 17, 1.25", use=f"self.layer({_SPECTRUM})"),
    _transform("Fade", "16, 16"),
    _transform("Vol", "0.5"),
    _transform("ComputeDeltas", "", _POWER),
    _transform("FrequencyMasking", "4", _POWER),
    _transform("TimeMasking", "4", _POWER),
    _transform("Loudness", "8000", fixed("torch.rand(1, 4000) - 0.5")),
    _transform("RNNTLoss", "", *_RNNT),
)

_WAV2VEC2 = (
    "'group_norm', [(8, 4, 2), (8, 2, 2)], False, 8, 0, 4, 2, 1, 2, {}0, 16, 0, 0, False, 0, None"
)
_MODELS = (
    _model("wav2vec2_model", _WAV2VEC2.format(""), x(2, 64), as_is("torch.tensor([64, 40])")),
    _model("wavlm_model", _WAV2VEC2.format("8, 16, "), x(2, 64)),
    _model("Conformer", "8, 2, 16, 1, 3", _FEATURES, _LENGTHS),
    _model("Emformer", "8, 2, 16, 1, 3", _FEATURES, _LENGTHS),
    _model("DeepSpeech", "8, 8, 4", x(2, 1, 6, 8)),
    _model("ConvTasNet", "2, 4, 8, 3, 4, 8, 1, 1", x(2, 1, 32)),
    _model("WaveRNN", "[2], 4, 2, 1, 8, 8, 3, 4, 4, 8", x(2, 1, 8), x(2, 1, 4, 6)),
)

SUBJECTS = _FUNCTIONS + _TRANSFORMS + _MODELS
