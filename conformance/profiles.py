"""How much each profile tries. A check reads a row with `backend.amount(profiles.NAME)`."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
DAY = 86_400
ALL = 10**6


@dataclass(frozen=True)
class Amount(Generic[T]):
    """An entry for each profile. `remote` takes the place of `default` on S3 and on services."""

    quick: T
    default: T
    thorough: T
    remote: T

    def of(self, profile: str, is_remote: bool = False) -> T:
        usual = self.remote if is_remote else self.default
        return {"quick": self.quick, "thorough": self.thorough}.get(profile, usual)


# fmt: off
# Generated inputs                  quick      default    thorough   remote
EXAMPLES =                   Amount(3,         20,        200,       20)
EXAMPLES_OF_SOURCES =        Amount(2,         8,         80,        8)
EXAMPLES_OF_CHUNKS =         Amount(1,         3,         40,        3)
EXAMPLES_OF_SCHEDULES =      Amount(2,         12,        120,       12)
EXAMPLES_OF_RUNS =           Amount(1,         3,         100,       3)
EXAMPLES_OF_STREAMS =        Amount(2,         4,         100,       4)
SHRINKING_STEPS =            Amount(20,        40,        400,       12)
SHRINKING_ACTIONS =          Amount(300,       400,       2000,      100)

# Round trips                       quick      default    thorough   remote
LARGE_MATRIX_ROWS =          Amount(300,       4400,      17_000,    600)
MANY_ITEMS =                 Amount(1010,      1100,      11_000,    1100)
LARGEST_TENSOR =             Amount(8 * MIB,   81 * MIB,  177 * MIB, 81 * MIB)
TRIES_BOTH_SIDES_OF_4_MIB =  Amount(False,     True,      True,      True)
TRIES_OVER_2_GIB =           Amount(False,     False,     True,      False)
TRIES_RARE_DTYPES =          Amount(False,     True,      True,      True)
TRIES_ONE_ELEMENT_CHUNKS =   Amount(False,     True,      True,      False)
MULTIPART_SIZES =            Amount(2,         7,         ALL,       7)
MEMORY_OF_A_WORKER =         Amount(4 * GIB,   4 * GIB,   12 * GIB,  4 * GIB)

# The largest number in the target's code that is tried as each of these
THRESHOLD_BYTES =            Amount(MIB,       256 * MIB, GIB,       128 * MIB)
THRESHOLD_ITEMS =            Amount(40,        5000,      70_000,    1100)
THRESHOLD_CHUNKS =           Amount(12,        1100,      11_000,    130)
THRESHOLD_SAVES =            Amount(12,        130,       2100,      33)
THRESHOLD_SECONDS =          Amount(60 * DAY,  60 * DAY,  60 * DAY,  60 * DAY)
GUIDED_INPUTS =              Amount(2,         24,        600,       6)
GUIDED_BYTES =               Amount(MIB,       128 * MIB, 10 * GIB,  64 * MIB)

# Combined extremes                 quick      default    thorough   remote
EXTREME_ITEMS =              Amount(4,         40,        300,       40)
EXTREME_BYTES =              Amount(MIB,       24 * MIB,  300 * MIB, 24 * MIB)
EXTREME_SMALL_ITEMS =        Amount(40,        1100,      11_000,    1100)
EXTREME_CHUNKS =             Amount(12,        370,       3000,      370)
DRAWN_LAYOUTS =              Amount(1,         4,         100,       2)
DRAWN_SMALL_ITEMS =          Amount(40,        300,       11_000,    100)

# Ranks and threads                 quick      default    thorough   remote
WORLD_SIZES_OF_A_CHECK =     Amount(1,         ALL,       ALL,       ALL)
REPEATS_ON_RANKS =           Amount(False,     True,      True,      True)
FAILS_DAEMONS_ON_RANKS =     Amount(False,     False,     True,      False)
TRIES_ELEVEN_RANKS =         Amount(False,     True,      True,      True)
SPAWNS_FROM_A_FORK =         Amount(True,      True,      False,     True)
PAUSES_IN_A_COMMIT =         Amount(1,         3,         ALL,       3)
PAUSES_IN_A_LOAD =           Amount(1,         2,         2,         2)
INTERLEAVED_LOADS =          Amount(2,         6,         40,        2)
INTERLEAVED_SAVES =          Amount(2,         6,         40,        3)
PREEMPTIONS =                Amount(12,        100,       2000,      25)
SIZE_OF_SEVERAL_PARTS =      Amount(MIB,       17 * MIB,  17 * MIB,  17 * MIB)
LAGS =                       Amount(1,         6,         200,       3)

# Histories                         quick      default    thorough   remote
BACKEND_HISTORIES =          Amount(1,         4,         40,        1)
ROUNDS_OF_A_LONG_RUN =       Amount(1,         3,         20,        2)
TIMED_HISTORIES =            Amount(0,         1,         20,        0)
BACKEND_WAITS =              Amount(1,         4,         40,        2)
MANAGER_HISTORIES =          Amount(2,         8,         100,       3)
MANAGER_WAITS =              Amount(1,         5,         40,        5)
STORAGE_HISTORIES =          Amount(3,         60,        300,       4)

# Faults in a backend               quick      default    thorough   remote
ITEMS_OF_A_FAULTY_SAVE =     Amount(2,         3,         8,         3)
TRIES_EVERY_FAULT =          Amount(False,     True,      True,      True)
TORN_WRITES =                Amount(0,         ALL,       ALL,       ALL)
RECORDERS =                  Amount(1,         ALL,       ALL,       ALL)
KILLS_BESIDE_A_RECORDING =   Amount(0,         1,         ALL,       1)
RARE_ERRORS =                Amount(12,        ALL,       ALL,       ALL)
ASYNC_WRITE_ERRORS =         Amount(1,         1,         ALL,       1)
READ_ERRORS_ON_RANKS =       Amount(2,         8,         ALL,       3)
RETRIES_IN_EVERY_WAY =       Amount(False,     True,      True,      True)
LARGE_SAVE_MIB =             Amount([6],       [65],      [6, 9, 17, 33, 65], [9])
FAULTS_IN_A_LARGE_SAVE =     Amount(1,         6,         ALL,       3)
ITEMS_OF_A_LONG_SAVE =       Amount(40,        1010,      1010,      1010)
FAULTS_IN_A_LONG_SAVE =      Amount(1,         2,         ALL,       1)
FAULTS_IN_MULTIPART_SAVES =  Amount(False,     True,      True,      True)
DAMAGES_LARGE_FILES =        Amount(False,     True,      True,      True)
DAMAGES_VALUES =             Amount(False,     True,      True,      True)
CUTS_OF_A_FILE =             Amount(1,         4,         4,         4)
FLIPS_IN_A_FILE =            Amount(2,         6,         64,        6)
LOSES_POWER_IN_EVERY_SAVE =  Amount(False,     True,      True,      True)
KILLS_UNDER_A_MANAGER =      Amount(1,         ALL,       ALL,       ALL)

# Faults in a manager. MAIN is a plain save in the background, or else a plain save
MAIN_CRASH_STATES =          Amount(6,         48,        ALL,       0)
MAIN_KILLS =                 Amount(3,         30,        ALL,       30)
MAIN_ERRORS =                Amount(4,         48,        ALL,       13)
OVERLAPPING_CRASH_STATES =   Amount(6,         24,        ALL,       0)
OTHER_CRASH_STATES =         Amount(6,         16,        ALL,       0)
OTHER_KILLS =                Amount(3,         10,        ALL,       4)
OTHER_ERRORS =               Amount(4,         8,         ALL,       4)
ERRORS_WITH_NO_WAIT =        Amount(1,         3,         ALL,       2)
DAMAGED_STEPS =              Amount(4,         18,        ALL,       18)
FAILED_RESUMES =             Amount(4,         32,        ALL,       12)
JOBS_AFTER_A_CRASH =         Amount(4,         12,        ALL,       3)
FAULTS_UNDER_RETENTION =     Amount(1,         2,         ALL,       2)
PAUSES_BESIDE_ANOTHER_JOB =  Amount(1,         5,         ALL,       2)
MODES_OF_A_SECOND_SAVE =     Amount(1,         2,         2,         1)

# A manager's states                quick      default    thorough   remote
FIXED_RUNS =                 Amount(1,         3,         3,         3)
UNUSUAL_RUNS =               Amount(0,         3,         3,         3)
THRESHOLD_STEPS =            Amount(2,         12,        99,        12)
RESUMING_WORLD_SIZES =       Amount([2, 1],    [2, 1, 3], [2, 1, 3], [2, 1, 3])

# Devices and storages              quick      default    thorough   remote
DEVICE_TENSORS =             Amount(12,        40,        300,       12)
DEVICE_TENSOR_MIB =          Amount(1,         3,         48,        1)
LARGE_FILE_SIZES =           Amount(0,         1,         ALL,       1)
STREAMS_LARGE_PIECES =       Amount(False,     True,      True,      True)
SIZE_OF_A_FAILING_STREAM =   Amount(200_000,   9 * MIB,   9 * MIB,   9 * MIB)

# A training command: faults, or for crash states the reruns that stand for them
JOB_KILLS =                  Amount(8,         40,        1000,      40)
JOB_STATES_KILLED_AGAIN =    Amount(1,         2,         8,         2)
JOB_SECOND_KILLS =           Amount(2,         6,         100,       6)
JOB_POWER_LOSSES =           Amount(3,         8,         200,       8)
JOB_LOST_RANKS =             Amount(2,         4,         30,        4)
JOB_SIGNALS =                Amount(2,         6,         60,        6)
JOB_WRITE_ERRORS =           Amount(3,         10,        100,       10)
JOB_READ_ERRORS =            Amount(2,         5,         50,        5)
# fmt: on
