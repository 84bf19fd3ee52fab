"""A variational Gaussian process. GPyTorch models are subclasses, so this module imports the library."""

import gpytorch
from torch import nn


class VariationalProcess(gpytorch.models.ApproximateGP):
    def __init__(self, inducing_points):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing_points))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing_points, distribution))
        self.mean = gpytorch.means.ConstantMean()
        prior = gpytorch.priors.GammaPrior(3.0, 6.0)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(lengthscale_prior=prior))

    def forward(self, inputs):
        return gpytorch.distributions.MultivariateNormal(self.mean(inputs), self.kernel(inputs))


class VariationalRegressor(nn.Module):
    def __init__(self, inducing_points):
        super().__init__()
        self.process = VariationalProcess(inducing_points)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    def forward(self, inputs):
        prediction = self.likelihood(self.process(inputs))
        return prediction.mean + prediction.variance
