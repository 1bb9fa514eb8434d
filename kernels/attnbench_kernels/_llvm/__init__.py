"""CPU kernels without a C compiler: vector code emitted through llvmlite and compiled in memory."""
