// result = 2 * x + y, for a tuple (x, y) of which the shader is given only the table.
// After a change: glslangValidator --target-env vulkan1.2 -g0 -x -o kernel.words kernel.comp,
// then put the words between the brackets of kernel.spv.in.
#version 460
#extension GL_EXT_buffer_reference : require

layout(local_size_x = 64) in;

// A leaf starts at a multiple of the device's alignment.
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Floats { float at[]; };
// A tuple's table holds the address of each of its elements.
layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer Table { Floats leaf[]; };

layout(push_constant) uniform Arguments {
    Table table;
    Floats result;
    uint count;
};

void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < count) {
        result.at[i] = 2.0 * table.leaf[0].at[i] + table.leaf[1].at[i];
    }
}
