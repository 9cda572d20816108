// Moves bytes between two arrays of words, at any byte offsets: one piece for each workgroup.

struct Piece {
    src: u32,
    dst: u32,
    len: u32,
}

@group(0) @binding(0) var<storage, read> pieces: array<Piece>;
@group(0) @binding(1) var<storage, read> source: array<u32>;
@group(0) @binding(2) var<storage, read_write> destination: array<atomic<u32>>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let piece = pieces[group.x];
    let end = piece.dst + piece.len;
    for (var word = piece.dst / 4u + lane; word * 4u < end; word += 64u) {
        // The bytes of this word that belong to the piece.
        let first = max(word * 4u, piece.dst);
        let count = min(word * 4u + 4u, end) - first;

        let at = piece.src + (first - piece.dst);
        let skipped = at % 4u;
        var bytes = source[at / 4u] >> (skipped * 8u);
        if skipped + count > 4u {
            bytes |= source[at / 4u + 1u] << (32u - skipped * 8u);
        }

        if count == 4u {
            atomicStore(&destination[word], bytes);
        } else {
            // Another workgroup may be writing the other bytes.
            let shift = first % 4u * 8u;
            let mask = ((1u << (count * 8u)) - 1u) << shift;
            atomicAnd(&destination[word], ~mask);
            atomicOr(&destination[word], (bytes << shift) & mask);
        }
    }
}
