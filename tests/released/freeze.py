"""Stores what a release offers and writes, for the tests of all later releases.

Run it with that release installed: `python -m tests.released.freeze tests/released/<version>`.
"""

import importlib
import inspect
import json
import pickle
import sys
from pathlib import Path

import torch
from torch import nn

import layerscope
from layerscope import cli

NAMESPACES = ["layerscope", "layerscope.bench"]
KINDS = ["input", "activation", "gradient", "weight", "weight_gradient", "update"]


def signatures(namespaces):
    """Each public function's and method's parameters. An attribute has none."""
    found = {}
    for namespace in namespaces:
        module = importlib.import_module(namespace)
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{namespace}.{name}"] = _parameters(value)
            for owner in value.__mro__ if inspect.isclass(value) else ():
                if owner.__module__.startswith("layerscope"):
                    for member in [*vars(owner), *getattr(owner, "__dataclass_fields__", ())]:
                        if not member.startswith("_"):
                            found[f"{namespace}.{name}.{member}"] = _parameters(
                                getattr(value, member, None)
                            )
    return found


def _parameters(value):
    # These classes are results, which users are given and do not make.
    if not callable(value) or value.__name__ in ("History", "Channels", "Monitor", "Results"):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _shown(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def _shown(default):
    return "a function" if callable(default) else repr(default)


def flags():
    (commands,) = cli.new_parser()._subparsers._group_actions
    return {
        name: sorted(parser._option_string_actions) for name, parser in commands.choices.items()
    }


def model():
    made = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
    with torch.no_grad():
        for parameter in made.parameters():
            parameter.copy_(torch.arange(parameter.numel()).view_as(parameter) % 3 - 1)
    return made


def batch(step):
    return (torch.arange(15.0).view(5, 3) * (step + 1)) % 7 - 3


def train(steps, path=None, state=None):
    """Returns the closed monitor, and its state before the last two steps."""
    net = model()
    optimizer = torch.optim.SGD(net.parameters(), 0)
    with layerscope.watch(net, kinds=KINDS, channels=True, path=path) as monitor:
        if state:
            monitor.load_state_dict(state)
        for step in steps:
            if step == steps[-2]:
                state = monitor.state_dict()
            net.train()(batch(step)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 3 == 0:
                net.eval()(batch(-step))
                net.train()
            monitor.step()
    return monitor, state


def captured(path=None):
    with layerscope.capture(net := model(), path=path, gradients=True) as calls:
        net(batch(0)).sum().backward()
    return calls


def drop_in():
    with layerscope.ActivationStats(net := model()) as stats:
        net(batch(0))
    return stats


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    monitor, state = train(range(6), folder / "run")
    captured(folder / "capture")
    frozen = {"signatures": signatures(NAMESPACES), "flags": flags(), "state": state}
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in frozen.pop("signatures").items())
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, value in frozen.items():
        (folder / f"{name}.json").write_text(json.dumps(value) + "\n")
    results = monitor.history().select("1"), layerscope.diagnose(monitor.history()), drop_in().hooks
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
