import numpy as np

import jaxnet as jn


def test_traces_are_an_even_sample_of_trials_and_neurons():
    times, states = np.arange(5.0), np.arange(30.0).reshape(2, 5, 3)
    ax = jn.plot.traces(jn.Run(times, states, states[:, -1], np.zeros(2)), most=2)
    drawn = [line.get_ydata() for line in ax.lines]
    np.testing.assert_array_equal(drawn, [states[0, :, 0], states[1, :, 2]])
