"""Public architectures at a tiny size. All that does not set the size keeps its default."""

import functools

import diffusers
import timm
import torch
import transformers

_TEXT_SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "d_ff": 48,
    "d_kv": 8,
    "ffn_dim": 48,
    "word_embed_proj_dim": 32,
    "embedding_size": 16,
    "hidden_dim": 48,
    "rotary_dim": 4,
    "num_decoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}
CAUSAL = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "phi", "phi3", "gpt2", "gptj"),
    *("gpt_neox", "opt", "bloom", "olmo2", "stablelm", "starcoder2", "cohere", "granite"),
    *("mixtral", "qwen3_moe", "mamba"),
)
MASKED = ("bert", "roberta", "distilbert", "albert", "electra", "deberta-v2")
SEQUENCE_TO_SEQUENCE = ("t5", "bart")

_VIT = {"img_size": 32, "embed_dim": 24, "depth": 2, "num_heads": 2}
TIMM = {
    "resnet10t": {},
    "mobilenetv3_small_050": {},
    "regnetx_002": {},
    "ghostnet_050": {},
    "test_efficientnet": {},
    "test_nfnet": {},
    "test_convnext": {},
    "convnextv2_atto": {"depths": (1, 1, 1, 1)},
    "vit_tiny_patch16_224": _VIT,
    "deit_tiny_distilled_patch16_224": _VIT,
    "beit_base_patch16_224": _VIT,
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "embed_dim": 12,
        "depths": (2, 2),
        "num_heads": (2, 2),
        "window_size": 4,
    },
    "mixer_s16_224": {"img_size": 32},
}


def language_model(kind):
    default = transformers.AutoConfig.for_model(kind)
    sizes = {name: size for name, size in _TEXT_SIZES.items() if _is_setting(default, name)}
    tokens = [name for name in ("pad", "bos", "eos") if _is_setting(default, f"{name}_token_id")]
    sizes |= {f"{name}_token_id": index for index, name in enumerate(tokens)}
    if kind == "t5":
        sizes["decoder_start_token_id"] = 0
    head = "CausalLM" if kind in CAUSAL else "MaskedLM" if kind in MASKED else "Seq2SeqLM"
    config = transformers.AutoConfig.for_model(kind, **sizes)
    ids = torch.randint(3, 64, (2, 7))
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return model, lambda model: model(input_ids=ids, labels=ids).loss


def _is_setting(config, name):
    return hasattr(config, name) and not isinstance(getattr(type(config), name, None), property)


def image_model(name):
    images = torch.randn(3, 3, 32, 32)
    model = timm.create_model(name, num_classes=5, **TIMM[name])
    return model, lambda model: (model(images) - 1).square().mean()  # some heads start at zero


def unet():
    model = diffusers.UNet2DModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    images, times = torch.randn(2, 3, 12, 12), torch.tensor([3, 500])
    return model, lambda model: model(images, times).sample.square().mean()


def conditional_unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
    )
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.randn(2, 5, 16)
    return model, lambda model: model(*inputs).sample.square().mean()


def autoencoder():
    images = torch.randn(2, 3, 8, 8)
    return diffusers.AutoencoderKL(), lambda model: model(images).sample.square().mean()


def diffusion_transformer():
    model = diffusers.DiTTransformer2DModel(2, 8, num_layers=2, sample_size=8)
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([3, 500]), torch.tensor([1, 2])
    return model, lambda model: model(*inputs).sample.square().mean()


# Each gives a model, and a function from that model, compiled or not, to its loss.
BUILDERS = {
    **{
        kind: functools.partial(language_model, kind)
        for kind in CAUSAL + MASKED + SEQUENCE_TO_SEQUENCE
    },
    **{name: functools.partial(image_model, name) for name in TIMM},
    **{f.__name__: f for f in (unet, conditional_unet, autoencoder, diffusion_transformer)},
}
