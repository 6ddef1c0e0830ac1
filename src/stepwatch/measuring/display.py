"""The path at which the first release's notebooks import `significant`."""

from stepwatch._core.display import significant as significant
