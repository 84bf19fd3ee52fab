"""Modules that use library objects as a user's model would. Imports no library, so that `load` has to."""

import torch
from torch import nn


class MethodCall(nn.Module):
    def __init__(self, net, method_name):
        super().__init__()
        self.net = net
        self.method_name = method_name

    def forward(self, inputs):
        return getattr(self.net, self.method_name)(inputs)


class NoisyInput(nn.Module):
    def __init__(self, net, scheduler):
        super().__init__()
        self.net = net
        self.scheduler = scheduler

    def forward(self, images):
        timesteps = torch.randint(self.scheduler.config.num_train_timesteps, (len(images),))
        return self.net(self.scheduler.add_noise(images, torch.randn_like(images), timesteps))


class SentenceEmbedding(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, *sentences):
        return self.net(self.net.preprocess(list(sentences[0])))["sentence_embedding"]


class LogProbability(nn.Module):
    def __init__(self, flow):
        super().__init__()
        self.flow = flow

    def forward(self, samples, context):
        return self.flow(context).log_prob(samples)


class SpikingLayer(nn.Module):
    def __init__(self, synapses, neuron):
        super().__init__()
        self.synapses = synapses
        self.neuron = neuron

    def forward(self, sequence):
        potential = self.neuron.reset_mem()
        for inputs in sequence:
            spikes, potential = self.neuron(self.synapses(inputs), potential)
        self.neuron.mem = potential.detach()  # Truncates backpropagation through time.
        return spikes + potential


class AveragedNetwork(nn.Module):
    def __init__(self, net, average):
        super().__init__()
        self.net = net
        self.average = average

    def forward(self, inputs):
        if self.training:
            self.average.update()
        return self.net(inputs) + self.average(inputs)
