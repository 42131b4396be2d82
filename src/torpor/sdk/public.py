"""The names that `torpor` exports."""

from torpor.sdk.approvals import Approval, AsyncApproval
from torpor.sdk.checkpoints import Checkpoint
from torpor.sdk.code import CodeError, CodeResult, Context, Execution
from torpor.sdk.events import Event
from torpor.sdk.file_values import Difference, FileEvent, FileInfo
from torpor.sdk.images import AsyncImage, Image, ImageInfo
from torpor.sdk.listeners import Listener
from torpor.sdk.processes import Chunk, Process, ProcessInfo, Result
from torpor.sdk.sandbox import AsyncSandbox, Sandbox
from torpor.sdk.secrets import AsyncSecret, Secret
from torpor.sdk.usage import Usage, UsageReport
from torpor.sdk.values import SandboxInfo
from torpor.sdk.volumes import AsyncVolume, Volume

__all__ = [
    "Approval",
    "AsyncApproval",
    "AsyncImage",
    "AsyncSandbox",
    "AsyncSecret",
    "AsyncVolume",
    "Checkpoint",
    "Chunk",
    "CodeError",
    "CodeResult",
    "Context",
    "Difference",
    "Event",
    "Execution",
    "FileEvent",
    "FileInfo",
    "Image",
    "ImageInfo",
    "Listener",
    "Process",
    "ProcessInfo",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "Secret",
    "Usage",
    "UsageReport",
    "Volume",
]
