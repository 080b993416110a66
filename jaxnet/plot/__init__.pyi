from ._memory import basins as basins
from ._memory import capacity as capacity
from ._memory import half_load as half_load
from ._memory import overlap as overlap
from ._memory import phase_diagram as phase_diagram
from ._memory import sparse_capacity as sparse_capacity
