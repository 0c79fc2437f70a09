"""Sound recipes that look odd in some way. None of them may raise an alarm."""

import copy
import itertools

import torch
import transformers
from torch import nn
from torch.nn import functional

from benchmarks.bugs.recipes import (
    CNN,
    GPT,
    LLAMA,
    MIXTRAL,
    MLP,
    SMALL,
    Recipe,
    adam,
    changed,
    classify,
    cnn,
    digits,
    gpt,
    llama,
    mlp,
    pretrained_llama,
    sgd,
    text,
    update,
)
from benchmarks.planted import data


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.unused = base, nn.ModuleDict()
        self.lora_A = nn.Linear(base.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.lora_B(self.lora_A(x))


def add_lora(model):
    for layer in model.requires_grad_(False).model.layers:
        layer.self_attn.q_proj = Lora(layer.self_attn.q_proj)
        layer.self_attn.v_proj = Lora(layer.self_attn.v_proj)


def zero_outputs(model):
    for layer in (model[3], *(one for b in model[1] for one in (b.attention.out, b.mlp[3]))):
        layer.weight.zero_()
        layer.bias.zero_()


def freeze_backbone(model):
    model[:2].requires_grad_(False)


def clipped(run, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()
    run.optimizer.zero_grad()


def accumulated(run, loss):
    (loss / 2).backward()
    update(run, run.loss(run.model, run.batch()) / 2)


def validate(run):
    if run.step % 20 == 19:
        with torch.no_grad():
            run.model.eval()(digits(64)[0])
        run.model.train()


def autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return classify(model, batch)


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 32), nn.Linear(64, 128)
        self.cell = cell(32, 64, batch_first=True)

    def forward(self, x):
        return self.head(self.cell(self.embed(x))[0])


def vit():
    sizes = {key: value for key, value in SMALL.items() if key != "vocab_size"}
    config = transformers.ViTConfig(
        **sizes, num_hidden_layers=4, image_size=8, patch_size=2, num_channels=1, num_labels=10
    )
    return transformers.ViTForImageClassification(config)


def resnet():
    config = transformers.ResNetConfig(
        num_channels=1, embedding_size=16, hidden_sizes=[16, 32], depths=[2, 2], num_labels=10
    )
    return transformers.ResNetForImageClassification(config)


def t5():
    config = transformers.T5Config(
        vocab_size=128, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4
    )
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    return nn.Sequential(nn.Embedding(128, 64), nn.TransformerEncoder(layer, 2), nn.Linear(64, 128))


def dense(*widths, act=nn.ReLU):
    pairs = [(nn.Linear(a, b), act()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])


def adversaries():
    maker = nn.Sequential(dense(8, 64, 64), nn.Sigmoid())
    return nn.ModuleDict({"maker": maker, "judge": dense(64, 64, 1, act=nn.LeakyReLU)})


def judged(model, images, label):
    logits = model.judge(images)
    return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def train_judge(run):
    if not run.step:
        run.other = adam(1e-3, betas=(0.5, 0.999))(run.model.judge)
    run.other.zero_grad()
    fake = run.model.maker(torch.randn(32, 8)).detach()
    (judged(run.model, digits()[0].flatten(1), 1) + judged(run.model, fake, 0)).backward()
    run.other.step()


def denoise(model, batch):
    clean, time = batch[0].flatten(1) * 2 - 1, torch.rand(len(batch[0]), 1)
    noise = torch.randn_like(clean)
    noisy = (1 - time).sqrt() * clean + time.sqrt() * noise
    return functional.mse_loss(model(torch.cat([noisy, time], 1)), noise)


class Policy(nn.Module):
    def forward(self, logits):
        return torch.distributions.Categorical(logits=logits)


def reinforce(model, batch):
    policy = model(batch[0])
    actions = policy.sample()
    return -(policy.log_prob(actions) * ((actions == batch[1]).float() - 0.1)).mean()


def q_networks():
    online = mlp()
    return nn.ModuleDict({"online": online, "target": copy.deepcopy(online).requires_grad_(False)})


def q_loss(model, batch):
    with torch.no_grad():
        greedy = model.online(batch[0]).argmax(1)
        actions = torch.where(torch.rand(32) < 0.5, torch.randint(10, (32,)), greedy)
        wanted = (actions == batch[1]) + 0.9 * model.target(digits()[0]).amax(1)
    return functional.smooth_l1_loss(model.online(batch[0])[range(32), actions], wanted)


def copy_to_target(run):
    if run.step % 20 == 19:
        run.model.target.load_state_dict(run.model.online.state_dict())


def variational(model, batch):
    images = batch[0].flatten(1)
    mean, log_variance = model[0](images).chunk(2, 1)
    logits = model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
    error = functional.binary_cross_entropy_with_logits(logits, images, reduction="sum")
    return (error + (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2) / len(images)


def sparse_table():
    return nn.Sequential(nn.Embedding(128, 32, sparse=True), nn.Linear(32, 128))


def warm_up(step):
    return min(step / 20, (80 - step) / 60)


RECIPES = {
    "MLP with dropout and validation": MLP.but(build=lambda: mlp(dropout=0.2), each_step=validate),
    "CNN with SGD, for long": CNN.but(make_optimizer=sgd(), steps=300),
    "ResNet": Recipe(resnet),
    "ViT": Recipe(vit, make_optimizer=adam(1e-3)),
    "Llama with clipping": LLAMA.but(build=lambda: llama(5), update=clipped),
    "warm-up from 0, decay to 0": LLAMA.but(rate_factor=warm_up),
    "warm restarts": MLP.but(rate_factor=lambda step: 1.001 - step % 25 / 24),
    "tied embeddings": LLAMA.but(build=lambda: llama(tie_word_embeddings=True)),
    "sparse embeddings": Recipe(
        sparse_table, text, make_optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.5)
    ),
    "LoRA": LLAMA.but(build=changed(pretrained_llama, add_lora), rate_factor=warm_up),
    "zero-initialized layers": GPT.but(build=changed(gpt, zero_outputs), rate_factor=warm_up),
    "frozen backbone": CNN.but(
        build=changed(cnn, freeze_backbone), prepare=lambda run: run.model[:2].eval()
    ),
    "mixture of experts": MIXTRAL,
    "T5": Recipe(t5, text, lambda model, batch: model(batch[0], labels=batch[1]).loss),
    "nn.TransformerEncoder": Recipe(encoder, text, make_optimizer=adam(1e-3)),
    "LSTM": Recipe(lambda: Recurrent(nn.LSTM), text),
    "GRU with accumulation": Recipe(lambda: Recurrent(nn.GRU), text, update=accumulated),
    "bfloat16 autocast": GPT.but(loss=autocast),
    "GAN": Recipe(
        adversaries,
        loss=lambda model, batch: judged(model, model.maker(torch.randn(32, 8)), 1),
        make_optimizer=lambda model: adam(1e-3, betas=(0.5, 0.999))(model.maker),
        each_step=train_judge,
        steps=200,
    ),
    "diffusion": Recipe(lambda: dense(65, 128, 128, 64, act=nn.SiLU), loss=denoise, steps=200),
    "REINFORCE": Recipe(lambda: nn.Sequential(mlp(), Policy()), loss=reinforce, steps=200),
    "DQN": Recipe(q_networks, loss=q_loss, each_step=copy_to_target, steps=200),
    "VAE": Recipe(lambda: nn.ModuleList([dense(64, 64, 16), dense(8, 64, 64)]), loss=variational),
    "full-batch descent": MLP.but(batch=lambda: [part[:256] for part in data("mlp")]),
}
