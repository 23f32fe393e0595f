//! The types that are generated from `wit/`. They stop at `sandbox` and `capabilities`.

#![allow(unreachable_pub, unsafe_code, clippy::all)]

wasmtime::component::bindgen!({
    path: "../../wit",
    inline: "package raylift:host; world plugin {
        include raylift:provider/suspending-machines-plugin@1.1.0;
        export raylift:provider/managed@1.1.0;
        export raylift:provider/discovery@1.1.0;
        export raylift:provider/importing@1.1.0;
        export raylift:provider/infrastructure@1.1.0;
        export raylift:provider/doctor@1.1.0;
        export raylift:provider/pricing@1.1.0;
        export raylift:provider/node-access@1.1.0;
        export raylift:provider/stored-jobs@1.1.0;
        export raylift:provider/migration@1.1.0;
    }",
    imports: { default: async | trappable },
    exports: { default: async },
});
