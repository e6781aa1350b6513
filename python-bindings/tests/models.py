"""Fitted models with chosen parameters, and float64 references."""

from contextlib import contextmanager

import numpy as np

import ferrolane


def linear(coef, intercept=0.0, cls=ferrolane.LinearRegression):
    model = cls()
    model.coef_, model.intercept_, model.n_features_in_ = coef, intercept, coef.shape[-1]
    return model


def kmeans(centers, cls=ferrolane.KMeans):
    model = cls(len(centers))
    model.cluster_centers_, model._n_threads = centers, 1
    model._n_features_out, model.n_features_in_ = centers.shape
    return model


def squared_distances(X, centers):
    return ((np.asarray(X, float)[:, None] - centers.astype(float)) ** 2).sum(axis=2)


@contextmanager
def natively():
    with ferrolane.profile() as profile:
        yield
    assert profile.calls
    assert all(call.route != "sklearn" for call in profile.calls), profile
