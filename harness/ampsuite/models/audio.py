"""A ViT on mel spectrograms and a wav2vec2, with tones for them to learn."""

import torch
from torch import nn
from torch.nn.functional import ctc_loss, unfold

from ampsuite.case.run import Run
from ampsuite.models.toy import Batches


def tones(pitches: torch.Tensor, samples: int) -> torch.Tensor:
    time = torch.arange(samples) / 16_000
    return torch.sin(2 * torch.pi * pitches.unsqueeze(-1) * time)


def spectrograms(
    run: Run, count: int = 4, bands: int = 80, frames: int = 128, window: int = 512
) -> Batches:
    """Noisy tones, with each tone's pitch as the target."""
    from torchaudio.transforms import MelSpectrogram

    targets = torch.linspace(-1, 1, count).unsqueeze(1)
    waves = tones(2000 + 1500 * targets[:, 0], (frames - 1) * 160)
    mel = MelSpectrogram(16_000, n_fft=window, hop_length=160, n_mels=bands)
    inputs = mel(waves + 0.01 * torch.randn_like(waves)).log1p().unsqueeze(1) / 4
    return run.batches(inputs, targets, size=4)


class SpectrogramViT(nn.Module):
    def __init__(
        self,
        layers: int = 1,
        heads: int = 2,
        width: int = 16,
        patch: tuple[int, int] = (40, 32),
        tokens: int = 8,
    ) -> None:
        from torchvision.models.vision_transformer import Encoder

        super().__init__()
        self.patch = patch
        self.embed = nn.Linear(patch[0] * patch[1], width)
        self.encoder = Encoder(tokens, layers, heads, width, 4 * width, 0.0, 0.0)
        self.head = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        patches = unfold(x, self.patch, stride=self.patch).transpose(1, 2)
        return self.head(self.encoder(self.embed(patches)).mean(dim=1))


class ViTBase(SpectrogramViT):
    """ViT-B/16 on one channel: 196 patches and a class token."""

    def __init__(self) -> None:
        super().__init__(layers=12, heads=12, width=768, patch=(16, 16), tokens=197)
        self.class_token = nn.Parameter(torch.zeros(1, 1, 768))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.embed(unfold(x, self.patch, stride=self.patch).transpose(1, 2))
        tokens = torch.cat([self.class_token.expand(len(tokens), -1, -1), tokens], dim=1)
        return self.head(self.encoder(tokens)[:, 0])


def timed_vit(run: Run) -> tuple[nn.Module, Batches]:
    assert run.batch_size is not None
    if run.full_size:
        return ViTBase().to(run.device), spectrograms(run, run.batch_size, 224, 224, window=2048)
    model = SpectrogramViT(heads=4, width=192, patch=(16, 16), tokens=40)
    return model.to(run.device), spectrograms(run, run.batch_size)


def small_wav2vec2(width: int = 16, hidden: int = 32) -> nn.Module:
    """One layer, with a CTC head over a blank and four letters."""
    from torchaudio.models import wav2vec2_model

    model = wav2vec2_model(
        extractor_mode="layer_norm",
        extractor_conv_layer_config=[(8, 16, 16), (8, 2, 2)],
        extractor_conv_bias=False,
        encoder_embed_dim=width,
        encoder_projection_dropout=0.0,
        encoder_pos_conv_kernel=3,
        encoder_pos_conv_groups=width // 16,
        encoder_num_layers=1,
        encoder_num_heads=2,
        encoder_attention_dropout=0.0,
        encoder_ff_interm_features=hidden,
        encoder_ff_interm_dropout=0.0,
        encoder_dropout=0.0,
        encoder_layer_norm_first=False,
        encoder_layer_drop=0.0,
        aux_num_out=5,
    )
    # CUDA's autocast normalises in fp32. The CPU's does not, and in old releases then fails.
    for norm in (each for each in model.modules() if isinstance(each, nn.LayerNorm)):
        norm.register_forward_pre_hook(lambda module, inputs: inputs[0].float())
    if torch.__version__ < "2.2":
        model.encoder.transformer.pos_conv_embed.register_forward_hook(untranspose_gradient)
    return model


def untranspose_gradient(module: nn.Module, inputs: object, output: torch.Tensor) -> None:
    """Up to torch 2.1, the CPU's GELU backward can return garbage for a transposed gradient."""
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient.mT.contiguous().mT)


def utterances(count: int = 4, samples: int = 96) -> tuple[torch.Tensor, torch.Tensor]:
    """Waveforms, and their transcripts of two letters, each letter spoken as a tone."""
    first = torch.arange(count) % 4
    letters = torch.stack([first, (first + 1) % 4], dim=1) + 1
    return tones(1000.0 * letters, samples).flatten(1), letters


def ctc(
    output: tuple[torch.Tensor, None], letters: torch.Tensor, zero_infinity: bool = False
) -> torch.Tensor:
    """The loss on wav2vec2's output. Zeros in `letters` are padding."""
    log_probs = output[0].float().log_softmax(dim=-1).transpose(0, 1)
    frames = torch.full((len(letters),), len(log_probs))
    lengths = (letters > 0).sum(dim=1).cpu()
    return ctc_loss(log_probs, letters, frames, lengths, zero_infinity=zero_infinity)


def timed_wav2vec2(run: Run) -> tuple[nn.Module, Batches]:
    from torchaudio.models import wav2vec2_base

    assert run.batch_size is not None
    if run.full_size:
        model, samples = wav2vec2_base(encoder_layer_drop=0.0, aux_num_out=5), 32_000
    else:
        model, samples = small_wav2vec2(width=192, hidden=768), 640
    return model.to(run.device), run.batches(*utterances(run.batch_size, samples))
