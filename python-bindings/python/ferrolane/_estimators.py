"""Subclasses that are accelerated without `install()`."""

from sklearn import cluster, linear_model

from ._proxies import attach


class LinearRegression(linear_model.LinearRegression):
    """scikit-learn's `LinearRegression`, accelerated, with the same parameters and attributes."""

    __module__ = "ferrolane"


class Ridge(linear_model.Ridge):
    """scikit-learn's `Ridge`, accelerated, with the same parameters and attributes."""

    __module__ = "ferrolane"


class KMeans(cluster.KMeans):
    """scikit-learn's `KMeans`, accelerated, with the same parameters and attributes."""

    __module__ = "ferrolane"


for _cls in (LinearRegression, Ridge, KMeans):
    attach(_cls)
