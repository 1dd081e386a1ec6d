// Copies the table that a scatter starts from, or fills it with a CONSTANT. A thread takes four values.

KERNEL(256) kernel(const TABLE* __restrict__ from, TABLE* __restrict__ to, int len) {
    BEGIN;
    typedef Pack<TABLE, 4> Four;
    const unsigned first = (blockIdx.x * 256 + threadIdx.x) * 4;
#ifdef CONSTANT
    if (first + 4 <= len) *(Four*)(to + first) = Four{{CONSTANT, CONSTANT, CONSTANT, CONSTANT}};
    else for (unsigned at = first; at < len; at++) to[at] = CONSTANT;
#else
    if (first + 4 <= len) *(Four*)(to + first) = *(const Four*)(from + first);
    else for (unsigned at = first; at < len; at++) to[at] = from[at];
#endif
}
