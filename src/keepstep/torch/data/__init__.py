"""Resuming a DataLoader, or any other iterable, in the middle of an epoch.

``registry`` chooses a cursor for each loader: one from ``map_style`` or ``iterable``, or else the
base class in ``cursor``. ``sampler_state`` saves what a loader keeps between passes. ``partition``
and ``reshard`` handle a change of world size. ``parts`` saves what training changes in datasets
and samplers. ``held`` has the loaders in ``state``, and ``observer`` watches all other DataLoaders.
``wrapped`` tracks the loaders of Accelerate and Fabric, which ``wrappers`` describes. ``streams``
and ``shuffle_buffer`` find the place in a stream of the ``datasets`` library.
"""
