"""A small real training job that each framework's tests run."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def cnn(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8)),
        nn.ReLU(inplace),
        nn.Flatten(),
        nn.Linear(288, 10),
    )


def datasets():
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 4
    labels = torch.tensor(digits.target)
    return TensorDataset(images[:256], labels[:256]), TensorDataset(
        images[256:320], labels[256:320]
    )


def loaders():
    return [DataLoader(dataset, 64) for dataset in datasets()]
