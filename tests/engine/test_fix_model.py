"""`fix_model` keeps the statistics that a layer has, does without those it has not, and leaves a plain torch model."""

import copy
import io
import pickle

import pytest
import timm
import torch
import torchvision
from torch import nn

from lightning_dp import PrivacyError, fix_model
from tests.engine.helpers import assert_exact
from tests.helpers import Task, table

LAYERS = {
    "BatchNorm": lambda: nn.BatchNorm2d(8),
    "no weights": lambda: nn.BatchNorm2d(8, affine=False),
    "with activation": lambda: timm.layers.BatchNormAct2d(8, drop_layer=nn.Dropout),
    "InstanceNorm": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
}
each_layer = pytest.mark.parametrize("name", LAYERS)


def network(name):
    return nn.Sequential(nn.Conv2d(3, 8, 2), LAYERS[name]())


def images():
    return 5 * torch.randn(4, 3, 5, 5) + 1


def pretrained(name):
    net = network(name)
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    net(images())
    return net.eval()


def assert_frozen_like(net, original):
    x = images().to(next(net.parameters()).dtype)
    net.train()(x)
    torch.testing.assert_close(net.eval()(x), original(x))
    torch.testing.assert_close(net.state_dict(), original.state_dict())


class WithoutTheLibrary(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("lightning_dp")
        return super().find_class(module, name)


def reloaded(net):
    return WithoutTheLibrary(io.BytesIO(pickle.dumps(net))).load()


@each_layer
@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy])
def test_copies_stay_on_their_statistics_and_need_only_torch(name, duplicate):
    original = pretrained(name)
    net = duplicate(duplicate(fix_model(copy.deepcopy(original))))
    assert_frozen_like(net, original)
    assert all(child.training for child in net.train()[1].children())


@each_layer
def test_a_model_with_replaced_layers_needs_only_torch(name):
    net, x = fix_model(network(name)).eval(), images()
    loaded = reloaded(net)
    loaded.load_state_dict(net.state_dict())
    torch.testing.assert_close(loaded(x), net(x))


def test_a_model_pickled_by_the_first_release_stays_frozen():
    original = pretrained("BatchNorm")
    net = copy.deepcopy(original)
    net[1].register_forward_pre_hook(pickle.loads(b"clightning_dp.gradients.batch_norm\n_use_stored_statistics\n."))
    assert_frozen_like(net, original)


@pytest.mark.parametrize(("width", "depth"), [(32, 20), (8, 10), (2, 1), (1, 1)])
def test_an_untrained_network_tells_its_inputs_apart(width, depth):
    blocks = [nn.Sequential(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ELU()) for _ in range(depth)]
    outputs = fix_model(nn.Sequential(*blocks))(torch.randn(64, width))
    assert outputs.std(0).mean() > 1e-3
    assert len((outputs / outputs.std()).round(decimals=2).unique(dim=0)) > 32


@each_layer
def test_an_untrained_layer_normalises_each_example_by_itself(name):
    net, x = fix_model(network(name)).eval(), 100 * images()
    assert 0.3 < net(x).std() < 1.1
    torch.testing.assert_close(net(x)[:1], net(x[:1]))
    assert not list(net.buffers())


def test_a_pretrained_backbone_is_kept_beside_a_new_head_even_with_no_count_of_batches():
    backbone = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    backbone[1].running_var.uniform_(0.5, 2)
    net = fix_model(nn.Sequential(backbone, nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)))
    assert (type(net[0][1]), type(net[2])) == (nn.BatchNorm1d, nn.GroupNorm)
    assert_exact(Task(net.train()), table(8))


@each_layer
@pytest.mark.parametrize("strict", [True, False])
def test_statistics_that_are_loaded_afterwards_are_used(name, strict):
    original, untouched = pretrained(name).double(), fix_model(network(name))
    net = copy.deepcopy(untouched).double()
    parameters = list(net.parameters())
    net.load_state_dict(original.state_dict(), strict=strict)
    assert_frozen_like(net, original)
    assert list(map(id, net.parameters())) == list(map(id, parameters))  # an optimizer may hold them
    assert not list(untouched.buffers())


def test_a_model_without_memory_takes_the_statistics_that_are_assigned_to_it():
    original = pretrained("BatchNorm")
    with torch.device("meta"):
        net = fix_model(network("BatchNorm"))
    net.load_state_dict(original.state_dict(), assign=True)
    assert_frozen_like(net, original)


def test_loading_statistics_that_were_never_trained_is_pointed_out():
    net = fix_model(network("BatchNorm"))
    with pytest.warns(match="no statistics yet.*again"):
        net.load_state_dict(network("BatchNorm").state_dict())
    assert isinstance(fix_model(net)[1], nn.GroupNorm)


def test_a_shared_layer_stays_shared():
    layer = nn.BatchNorm2d(8)
    net = fix_model(nn.Sequential(layer, nn.Sequential(layer)))
    assert net[0] is net[1][0]


def test_an_untrained_efficientnet_keeps_its_signal():
    features = fix_model(torchvision.models.efficientnet_b0().features).eval()
    assert features(torch.randn(2, 3, 32, 32)).std(0).mean() > 0.01


def test_a_lazy_layer_needs_its_shape_first():
    net = nn.Sequential(nn.LazyBatchNorm2d())
    with pytest.raises(PrivacyError, match=r"lazy layer.*eval mode"):
        fix_model(net)
    net.eval()(images())
    assert isinstance(fix_model(net)[0], nn.GroupNorm)
