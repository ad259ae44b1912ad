"""Trains a one-step generator as MeanFlow does, with a jvp through attention in each step.

Geng, Deng, Bai, Kolter and He, "Mean Flows for One-step Generative Modeling", 2025.
"""

import torch
from torch import Tensor, nn

import warpmax

TOKENS, FEATURES, HEADS, WIDTH = 8, 2, 2, 32


class AverageVelocity(nn.Module):
    """Of the flow from time `r` to time `t`."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.qkv = nn.Linear(FEATURES + 2, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, FEATURES))

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        times = torch.cat([t, t - r], -1).expand(-1, TOKENS, -1)
        x = self.embed(torch.cat([z, times], -1))
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        with torch.autocast("cuda", torch.bfloat16, enabled=z.is_cuda):  # for the fused kernel
            attended = warpmax.attention(q, k, v)
        return self.head(x + attended.flatten(2))


def main() -> None:
    torch.manual_seed(0)
    model, centre = AverageVelocity(), torch.tensor([2.0, -1.0])
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(200):
        data = centre + 0.1 * torch.randn(64, TOKENS, FEATURES)
        velocity = torch.randn_like(data) - data
        r, t = torch.rand(2, 64, 1, 1).sort(0).values
        along_the_flow = velocity, torch.zeros_like(r), torch.ones_like(t)
        u, du_dt = torch.func.jvp(model, (data + t * velocity, r, t), along_the_flow)[:2]
        loss = (u - (velocity - (t - r) * du_dt).detach()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    noise, start = torch.randn(256, TOKENS, FEATURES), torch.zeros(256, 1, 1)
    samples = noise - model(noise, start, start + 1).detach()
    for name, points in (("noise", noise), ("samples of one step", samples)):
        print(f"Distance of {name} from the data: {(points - centre).norm(dim=-1).mean():.2f}")


if __name__ == "__main__":
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        main()
