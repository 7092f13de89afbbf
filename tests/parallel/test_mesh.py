import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from dsv3 import Config, Layout
from dsv3.parallel.mesh import Mesh


@pytest.fixture
def mesh_of():
    def make(rank, world_size, **degrees):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
        return Mesh(Layout(**degrees).resolve(world_size, Config.load("deepseek-v3")), "cpu")

    yield make
    dist.destroy_process_group()


def assert_members(mesh, expected):
    for name, ranks in expected.items():
        assert mesh[name].ranks == tuple(ranks), name
        assert dist.get_process_group_ranks(mesh[name].group) == list(ranks), name
        assert mesh[name].index == list(ranks).index(mesh.rank)
    for grid in (mesh.dense, mesh.expert):
        for name in grid.mesh_dim_names:
            assert grid[name].mesh.tolist() == list(mesh[name].ranks)


def test_members_at_8_ranks(mesh_of):
    mesh = mesh_of(6, 8, cp=2, tp=2, ep=2, etp=2)
    dense = {"tp": [6, 7], "cp": [4, 6], "dp": [2, 6], "dp_cp": [0, 2, 4, 6], "pp": [6]}
    assert_members(
        mesh, dense | {"etp": [6, 7], "ep": [4, 6], "edp": [2, 6], "ep_etp": range(4, 8)}
    )


def test_members_at_2048_ranks(mesh_of):
    mesh = mesh_of(777, 2048, pp=16, ep=64)
    expected = {"pp": range(9, 2048, 128), "dp": range(768, 896), "tp": [777], "ends": [777]}
    assert_members(mesh, expected | {"ep": range(768, 832), "edp": [777, 841]})


def test_tp_and_then_ep_are_innermost(mesh_of):
    mesh = mesh_of(2047, 2048, pp=16, tp=2, ep=64, etp=2)
    expected = {"tp": [2046, 2047], "etp": [2046, 2047], "ep": range(1921, 2048, 2)}
    assert_members(mesh, expected | {"ends": [127, 2047]})
