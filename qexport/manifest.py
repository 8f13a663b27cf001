from qexport.schema import Record
class Compilation(Record):
    qnn_ops: int
    compiler_seconds: float
