"""Small networks in plain PyTorch, each of which exercises operators that the others do not."""

import torch
from torch import nn
from torch.nn import functional


class Network(nn.Module):
    """Named layers and a function `forward(self, *inputs)` over them."""

    def __init__(self, forward, **layers):
        super().__init__()
        self._forward = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self._forward(self, *inputs)


def build_unet():
    def forward(net, x):
        top = net.top(x)
        middle = net.middle(functional.max_pool2d(top, 2))
        bottom = net.bottom(functional.avg_pool2d(middle, 2))
        middle = middle + functional.interpolate(bottom, scale_factor=2, mode="bilinear")
        return net.head(torch.cat([top, net.up(middle)], 1)).softmax(1)

    return Network(
        forward,
        top=nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU()),
        middle=nn.Sequential(nn.Conv2d(6, 12, 3, padding=1), nn.GroupNorm(3, 12), nn.SiLU()),
        bottom=nn.Conv2d(12, 12, 3, padding=2, dilation=2),
        up=nn.ConvTranspose2d(12, 6, 2, stride=2),
        head=nn.Conv2d(12, 4, 1),
    )


def build_super_resolution():
    features = [nn.ReflectionPad2d(2), nn.Conv2d(3, 8, 5), nn.InstanceNorm2d(8, affine=True), nn.PReLU(8)]
    return nn.Sequential(*features, nn.Conv2d(8, 12, 3), nn.PixelShuffle(2), nn.Upsample(scale_factor=2), nn.Tanh())


def build_video_classifier():
    features = [nn.Conv3d(3, 5, 3, padding=1), nn.Hardswish(), nn.MaxPool3d(2), nn.Conv3d(5, 7, (1, 3, 3)), nn.ELU()]
    return nn.Sequential(*features, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(7, 4), nn.LogSoftmax(1))


def build_optical_flow_warp():
    def forward(net, x):
        return functional.grid_sample(x, net.flow(x).tanh().permute(0, 2, 3, 1), align_corners=False)

    return Network(forward, flow=nn.Conv2d(3, 2, 3, stride=2))


def build_wavenet():
    def forward(net, x):
        x = x.transpose(1, 2)
        for layer in net.layers:
            signal, gate = layer(functional.pad(x, (layer.dilation[0], 0))).chunk(2, 1)
            x = x + signal.tanh() * gate.sigmoid()
        return x

    return Network(forward, layers=nn.ModuleList(nn.Conv1d(8, 16, 2, dilation=2**i) for i in range(3)))


def build_recurrent(layer_class, **options):
    def forward(net, x):
        states = net.cells(x)[0]
        return states, states[:, -1].argmax(1)

    return Network(forward, cells=layer_class(8, 11, batch_first=True, **options))


def build_recommender():
    def forward(net, ids, mask):
        items = net.items(ids) * mask[..., None]
        pairs = items.sum(1) ** 2 - (items**2).sum(1)
        return torch.einsum("bd,nd->bn", functional.normalize(pairs), net.items.weight).topk(5)

    return Network(forward, items=nn.Embedding(100, 12))


def build_mixture_of_experts():
    def forward(net, x):
        scores = net.router(x)
        top_scores, top_indices = scores.topk(2)
        weights = torch.zeros_like(scores).scatter(-1, top_indices, top_scores.softmax(-1))
        return (torch.stack([expert(x) for expert in net.experts], -1) * weights[:, :, None]).sum(-1).cumsum(1)

    experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Mish()) for _ in range(4))
    return Network(forward, router=nn.Linear(8, 4), experts=experts)


def build_detection_head():
    def forward(net, x):
        boxes = net.head(x).flatten(2).transpose(1, 2).flatten(0, 1)
        kept = boxes[boxes[:, 4].sigmoid() > 0.5]
        return torch.cat([kept[:, :2] - kept[:, 2:4].exp(), kept[:, :2] + kept[:, 2:4].exp()], 1).clamp(-2, 2)

    return Network(forward, head=nn.Conv2d(3, 5, 8, stride=8))


def build_traced_branch():
    def forward(net, x):
        return torch.cond(x[0].sum() > 0, lambda x: net.layer(x).relu(), lambda x: x.cos(), (x,))

    return Network(forward, layer=nn.Linear(8, 8))


class ScriptedRecurrence(nn.Module):
    """A loop over time, with a branch on the data and a list that grows."""

    def __init__(self):
        super().__init__()
        self.input_projection = nn.Linear(8, 8)
        self.state_projection = nn.Linear(8, 8)

    def forward(self, x):
        state = torch.zeros_like(x[:, 0])
        states = []
        for step in range(x.size(1)):
            if bool(x[0, step].sum() > 0):
                state = torch.tanh(self.input_projection(x[:, step]) + self.state_projection(state))
            else:
                state = 0.5 * state - x[:, step]
            states.append(state)
        return torch.stack(states, 1)


class ScriptedHalving(nn.Module):
    """A loop with a data-dependent trip count."""

    def forward(self, x):
        steps = torch.tensor(0)
        while bool(x.abs().max() > 0.1):
            x = x / 2
            steps = steps + 1
        return x, steps
