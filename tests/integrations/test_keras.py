import pytest
import torch

import layerscope
from layerscope.integrations import keras as scope
from tests.reference import assert_summarizes

keras, tf = scope.keras, scope.tf


def model_and_input():
    keras.utils.set_random_seed(0)
    inner = keras.Sequential([keras.layers.Dense(5, "relu", name="up")], name="block")
    model = keras.Sequential(
        [inner, keras.layers.Dropout(0.5, name="drop"), keras.layers.Dense(1, name="head")]
    )
    return model, tf.random.normal((8, 3))


def test_statistics_of_a_fit_go_to_the_same_files(tmp_path):
    model, x = model_and_input()
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    with scope.watch(model, path=tmp_path) as monitor:
        stepping = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: monitor.step()
        )
        model.fit(x, x[:, :1], batch_size=4, shuffle=False, callbacks=[stepping], verbose=0)
        model(x)
    history = layerscope.load(tmp_path)
    assert [site.name for site in history] == ["block.up", "drop", "head"]
    assert history.module_types["drop"] == "Dropout"
    assert_summarizes(
        history["block.up", "activation"][1], torch.tensor(model.layers[0](x[4:]).numpy())
    )
    assert monitor.history("eval")["head", "activation"].count.tolist() == [8]
    assert not hasattr(model.layers[1], "_forward_hooks")


def test_a_capture_compares_with_a_torch_port(tmp_path):
    model, x = model_and_input()
    bare = model(x).numpy()
    with scope.capture(model, [keras.layers.Dense], tmp_path):
        assert (model(x).numpy() == bare).all()
    calls, port = layerscope.load_capture(tmp_path), torch.nn.Linear(5, 1)
    port.weight.data, port.bias.data = (torch.tensor(w.T) for w in model.layers[2].get_weights())
    with layerscope.capture(port) as ported:
        calls["head"][0].replay(port)
    assert list(calls) == ["block.up", "head"]
    assert calls.compare(ported, atol=1e-6, rename={"head": ""}) is None


def test_dtypes_survive():
    layer = keras.layers.Identity(dtype="bfloat16")
    with scope.capture(layer) as calls:
        layer([tf.ones(2, tf.bfloat16), tf.constant([True]), tf.constant([3])])
    assert [x.dtype for x in calls[""][0].output] == [torch.bfloat16, torch.bool, torch.int32]


@pytest.mark.parametrize("tool", [scope.watch, scope.capture])
def test_symbolic_tensors_get_a_message(tool):
    model, x = model_and_input()
    model(x)  # or its variables would be made in the trace that fails, and stay empty
    model.compile("sgd", "mse")
    with pytest.raises(RuntimeError, match="run_eagerly=True"), tool(model):
        model.fit(x, x[:, :1], verbose=0)
    assert tf.function(model)(x).shape == (8, 1)  # nothing is left behind
