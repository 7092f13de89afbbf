"""Kernels and backends as a user would write them, for `--backend` and `--peer`."""

from collections import Counter

import torch

import dsv3
from dsv3_kernels import twins

calls = Counter()


def grouped_mm(x, w, offsets):
    calls["grouped_mm"] += 1
    *groups, rest = x.tensor_split(offsets.tolist())
    products = [rows @ weight.T for rows, weight in zip(groups, w, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), w.shape[1])])


def too_large(x, w, offsets):
    return 1.5 * grouped_mm(x, w, offsets)


def forward_only(x, w, offsets):
    return grouped_mm(x, w, offsets).detach()


def declines(*_):
    raise NotImplementedError("only on Tuesdays")


def needs_data(x, w, offsets):
    return torch.from_numpy(grouped_mm(x, w, offsets).detach().numpy())


class Mine(dsv3.TorchBackend):
    grouped_mm = staticmethod(grouped_mm)


class Wrong(dsv3.TorchBackend):
    grouped_mm = staticmethod(too_large)


class NeedsData(dsv3.TorchBackend):
    grouped_mm = staticmethod(needs_data)


class Several(Mine):
    route = staticmethod(twins.route)
    attention = staticmethod(twins.attention)
