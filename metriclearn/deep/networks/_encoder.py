"""What turns any network's output into an encoding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class Encoder(nn.Module):
    """A network, a ``projection`` to the encoding's width, and the constraints on the result.

    With ``mirror``, a picture's encoding outside training is the mean over it and its mirror image.
    """

    def __init__(
        self,
        body: nn.Module,
        projection: nn.Module | None = None,
        *,
        normalize: bool = True,
        non_negative: bool = False,
        mirror: bool = False,
    ) -> None:
        super().__init__()
        self.body, self.projection = body, projection or nn.Identity()
        self.normalize, self.non_negative, self.mirror = normalize, non_negative, mirror

    def forward(self, batch: Any) -> Tensor:
        outputs = self.body(batch)
        if self.mirror and not self.training:
            outputs = (outputs + self.body(batch.flip(-1))) / 2
        outputs = self.projection(outputs.reshape(len(outputs), -1))
        # Distances need more digits than mixed precision has.
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        if self.non_negative:
            outputs = functional.softplus(outputs, beta=4)
        return functional.normalize(outputs) if self.normalize else outputs
