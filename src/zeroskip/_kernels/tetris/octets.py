"""Orders the columns of an unstructured weight so that it is 2:4, and lays it out for gathered.cu.

A tile of 16 or 32 filters drops the columns that it does not use. The others go into octets: the 8 cells
that ldmatrix reads at once. Place i of an octet takes a cell in bank group i, so no read has a bank conflict.
Each half is a quad, in which no filter has more than two nonzeros. An unused place reads a cell of zeros.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

STEP_COLUMNS = 32


def steps_of(tiles: Tensor, cells: Tensor, zeros_at: int) -> Tensor:
    """int32 [tiles, steps, words], as gathered_weight.cuh reads it.

    The weight is [tiles, filters, columns], and `cells` has the one that each column meets. Those from
    `zeros_at`, a multiple of 8, hold zeros.
    """
    (count, filters, columns), device = tiles.shape, tiles.device
    users = torch.zeros(count, columns, dtype=torch.int64, device=device)
    for row in range(filters):
        users |= (tiles[:, row] != 0).long() << row
    order = octets_of(users.cpu(), cells % 8).flatten(1)
    order = F.pad(order, (0, -order.shape[1] % STEP_COLUMNS), value=columns)
    blank = zeros_at + torch.arange(order.shape[1]) % 8
    read = torch.where(order < columns, F.pad(cells, (0, 1))[order], blank).view(-1, STEP_COLUMNS).to(device)

    ordered = F.pad(tiles, (0, 1)).gather(2, order.to(device)[:, None].expand(-1, filters, -1))
    # Filter (g, tile, h) is row g + 8 h of a product, so that a lane has the sums of adjacent filters.
    quads = (
        ordered.view(count, filters, -1, STEP_COLUMNS)
        .transpose(1, 2)
        .reshape(-1, 8, filters // 16, 2, 2, 4, 4)
    )
    used = quads != 0
    first = torch.where(used[..., 0], 0, torch.where(used[..., 1], 1, 2))
    second = torch.where(used[..., 3] | (first == 2), 3, torch.where(used[..., 2] | (first == 1), 2, 1))
    values = quads.gather(-1, torch.stack([first, second], -1))  # [step, g, tile, h, half, q, 2]
    values = values.permute(0, 2, 1, 5, 4, 3, 6).flatten(1).view(torch.int32)
    shifts = (16 * torch.arange(2).view(2, 1, 1) + 4 * torch.arange(4)).to(device)
    metadata = ((first + 4 * second) << shifts).sum((3, 5)).expand(-1, 8, 2, 2)  # [step, g, tile, half]
    rest = torch.stack([metadata.flatten(1), 16 * read], -1).flatten(1).int()
    return torch.cat([values, rest], 1).unflatten(0, (count, -1))


def octets_of(users: Tensor, banks: Tensor) -> Tensor:
    """[tiles, octets, 8] of column numbers, with the number of columns in unused places.

    `users` is [tiles, columns], with a bit for each filter that has a nonzero there. Each column takes
    the first place that it fits, and those with the most nonzeros choose first.
    """
    tiles, columns = users.shape
    longest = int(banks.bincount().max())
    members = [(banks == bank).nonzero().flatten() for bank in range(8)]
    queues = torch.stack([F.pad(each, (0, longest - len(each)), value=columns) for each in members])
    users = F.pad(users, (0, 1))[:, queues]
    weights = sum(users >> bit & 1 for bit in range(32))
    by_weight = torch.as_tensor(weights).argsort(descending=True, stable=True)
    users = users.gather(2, by_weight).view(2 * tiles, 4, longest)
    queues = queues.expand(tiles, -1, -1).gather(2, by_weight).view(2 * tiles, 4, longest)
    queues = queues.masked_fill(users == 0, columns)
    longest = max(1, int((users != 0).sum(2).max()))

    # Two places of a quad always fit. The heaviest columns of the first meet the lightest of the second.
    room = 2 * longest + 1  # The last takes the columns that no filter uses.
    quads = torch.full((4, 2 * tiles, room), columns)
    quads[0, :, :longest], quads[1, :, :longest] = queues[:, 0, :longest], queues[:, 1, :longest].flip(1)
    one, other = (
        F.pad(each, (0, room - longest)) for each in (users[:, 0, :longest], users[:, 1, :longest].flip(1))
    )
    once, twice = one | other, one & other
    for place in (2, 3):
        placed, barred = torch.zeros_like(once), twice.clone()
        for index in range(longest):
            column = users[:, place, index, None]
            at = ((barred & column) == 0).byte().argmax(1, keepdim=True).masked_fill_(column == 0, room - 1)
            barred.scatter_(1, at, -1)
            placed.scatter_(1, at, column)
            quads[place].scatter_(1, at, queues[:, place, index, None])
        once, twice = once | placed, twice | once & placed
    octets = quads.view(4, tiles, 2, room).permute(1, 3, 2, 0).reshape(tiles, room, 8)
    is_used = (octets < columns).any(2).any(0)
    is_used[0] = True
    return octets[:, is_used]
