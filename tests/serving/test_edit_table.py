import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from steerx.hooks.steering import Edit
from steerx.serving.edit_table import NONE, EditTable

CPU = torch.device("cpu")


def add(states, strength, direction):
    return states + strength * direction


def scale(states, strength, factors):
    return states * (1 + strength * factors)


def turn(states, strength, matrix):
    return states + strength * (states @ matrix)


def edited(table, block, choice, strength, states):
    for gathered in table.gather(block, choice, strength):
        states = gathered(states)
    return states


@pytest.mark.parametrize("shape", [(7, 3, 4), (7, 4), (1, 7, 4), (14, 1, 4)])
def test_each_row_gets_its_own_entry_in_order(shape):
    def edit(block, change):
        return Edit(block, change, (torch.randn(4),), stackable=True)

    entries = [
        [edit(0, add), edit(0, scale)],
        [edit(0, scale), edit(0, add), edit(1, add)],
        [Edit(0, turn, (torch.randn(4, 4),))],
        [Edit(0, turn, (torch.randn(4, 4),)), edit(0, add)],
        [edit(1, add)],
    ]
    choice, strength = torch.tensor([1, 0, NONE, 3, 2, 4, 1]), torch.tensor([1, -2, 1, 0.5, 3, 1, 0])
    states, table = torch.randn(shape), EditTable(entries, CPU)
    assert table.blocks == [0, 1]
    for block in (0, 1, 2):
        expected = states.reshape(7, -1, 4).clone()
        for row, entry in enumerate(choice.tolist()):
            for each in entries[entry] if entry != NONE else ():
                if each.block == block:
                    expected[row] = each.change(expected[row], strength[row], *each.tensors)
        torch.testing.assert_close(edited(table, block, choice, strength, states), expected.reshape(shape))


def test_other_rows_stay_bit_for_bit_beside_an_infinite_vector():
    table = EditTable([[Edit(0, add, (torch.full((4,), torch.inf),), stackable=True)]], CPU)
    states = torch.randn(3, 4).bfloat16()
    result = edited(table, 0, torch.tensor([0, NONE, 0]), torch.tensor([1.0, 1, 0]), states)
    assert result.dtype == states.dtype and result[0].isinf().all() and result[1:].equal(states[1:])


def test_operations_do_not_grow_with_the_number_of_vectors():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    def operations(vectors):
        table = EditTable([[Edit(0, add, (torch.randn(4),), stackable=True)] for _ in range(vectors)], CPU)
        arguments = torch.arange(64) % vectors, torch.rand(64), torch.randn(64, 4)
        with Counting() as counting:
            edited(table, 0, *arguments)
        return counting.count

    assert operations(2) == operations(64) > 0
