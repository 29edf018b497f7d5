//! The part of libfabric's interface that is used, under the names of its headers.
//!
//! Most of libfabric's calls are inline functions that go through an object's tables, so the tables
//! are declared here. A structure that the library allocates is declared up to the last field that
//! is used. `layout.rs` has a C compiler compare all of it with the headers.
#![allow(non_camel_case_types)]

#[cfg(test)]
mod layout;

use std::ffi::{c_char, c_int, c_void};

/// A pointer that is never followed.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Unused(usize);

macro_rules! declare {
    (
        $(const $constant:ident: $kind:ty = $value:expr;)*
        $(struct $name:ident: $extent:ident { $($field:ident: $type:ty),* $(,)? })*
    ) => {
        $(pub(super) const $constant: $kind = $value;)*
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug)]
            pub(super) struct $name { $(pub(super) $field: $type),* }

            #[cfg(test)]
            impl layout::InC for $name {
                fn in_c() -> String {
                    concat!("struct ", stringify!($name)).into()
                }
            }
        )*

        /// What the headers must make true, in C.
        #[cfg(test)]
        pub(super) fn claims() -> Vec<String> {
            use layout::{Extent, field};
            let mut claims = vec![$(format!("{} == {}ULL", stringify!($constant), $constant)),*];
            $(
                claims.push(Extent::$extent.claim::<$name>());
                $(
                    let offset = std::mem::offset_of!($name, $field);
                    claims.push(field::<$name, $type>(stringify!($field), offset));
                )*
            )*
            claims
        }
    };
}

pub(super) type fi_getinfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;
pub(super) type fi_dupinfo = unsafe extern "C" fn(*const fi_info) -> *mut fi_info;
pub(super) type fi_freeinfo = unsafe extern "C" fn(*mut fi_info);
pub(super) type fi_fabric =
    unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int;
pub(super) type fi_version = unsafe extern "C" fn() -> u32;
pub(super) type fi_strerror = unsafe extern "C" fn(c_int) -> *const c_char;

/// Makes a `Child` of a `Parent` as its `Attributes` say.
type Open<Parent, Attributes, Child> =
    unsafe extern "C" fn(*mut Parent, *mut Attributes, *mut *mut Child, *mut c_void) -> c_int;

declare! {
    const FI_TAGGED: u64 = 1 << 3;
    const FI_RECV: u64 = 1 << 10;
    const FI_SEND: u64 = 1 << 11;
    const FI_LOCAL_COMM: u64 = 1 << 51;
    const FI_REMOTE_COMM: u64 = 1 << 52;
    const FI_PROV_ATTR_ONLY: u64 = 1 << 54;
    const FI_SOURCE: u64 = 1 << 57;
    const FI_CONTEXT: u64 = 1 << 59;
    const FI_CONTEXT2: u64 = 1 << 52;
    const FI_ORDER_SAS: u64 = 1 << 8;
    const FI_ADDR_UNSPEC: u64 = u64::MAX;
    const FI_MR_LOCAL: c_int = 1 << 2;
    const FI_MR_VIRT_ADDR: c_int = 1 << 4;
    const FI_MR_ALLOCATED: c_int = 1 << 5;
    const FI_MR_PROV_KEY: c_int = 1 << 6;
    const FI_MR_ENDPOINT: c_int = 1 << 9;
    const FI_SOCKADDR: u32 = 1;
    const FI_SOCKADDR_IN6: u32 = 3;
    const FI_EP_RDM: u32 = 3;
    const FI_THREAD_DOMAIN: u32 = 3;
    const FI_RM_ENABLED: u32 = 2;
    const FI_CQ_FORMAT_MSG: u32 = 2;
    const FI_WAIT_NONE: u32 = 0;
    const FI_WAIT_FD: u32 = 3;
    const FI_GETWAIT: c_int = 5;
    const FI_ENABLE: c_int = 6;
    const FI_EAGAIN: c_int = libc::EAGAIN;
    const FI_ENODATA: c_int = libc::ENODATA;
    const FI_EAVAIL: c_int = 259;

    struct fi_info: Prefix {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut c_void,
        dest_addr: Unused,
        handle: Unused,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
    }
    struct fi_tx_attr: Prefix { caps: u64, mode: u64, op_flags: u64, msg_order: u64 }
    struct fi_rx_attr: Prefix {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
    }
    struct fi_ep_attr: Prefix {
        r#type: u32,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
        msg_prefix_size: usize,
        max_order_raw_size: usize,
        max_order_war_size: usize,
        max_order_waw_size: usize,
        mem_tag_format: u64,
    }
    struct fi_domain_attr: Prefix {
        domain: Unused,
        name: *mut c_char,
        threading: u32,
        control_progress: u32,
        data_progress: u32,
        resource_mgmt: u32,
        av_type: u32,
        mr_mode: c_int,
    }
    struct fi_fabric_attr: Prefix { fabric: Unused, name: *mut c_char, prov_name: *mut c_char }

    struct fi_av_attr: Whole {
        r#type: u32,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: Unused,
        map_addr: Unused,
        flags: u64,
    }
    struct fi_cq_attr: Whole {
        size: usize,
        flags: u64,
        format: u32,
        wait_obj: u32,
        signaling_vector: c_int,
        wait_cond: u32,
        wait_set: Unused,
    }
    struct fi_cq_msg_entry: Whole { op_context: *mut c_void, flags: u64, len: usize }
    struct fi_cq_err_entry: Growing {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: Unused,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
    }
    struct fi_context2: Whole { internal: [*mut c_void; 8] }

    struct fid: Whole { fclass: usize, context: Unused, ops: *mut fi_ops }
    struct fi_ops: Prefix {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int,
    }

    struct fid_fabric: Prefix { fid: fid, ops: *mut fi_ops_fabric }
    struct fi_ops_fabric: Prefix {
        size: usize,
        domain: Open<fid_fabric, fi_info, fid_domain>,
        passive_ep: Unused,
        eq_open: Unused,
        wait_open: Unused,
        trywait: Option<unsafe extern "C" fn(*mut fid_fabric, *mut *mut fid, c_int) -> c_int>,
    }

    struct fid_domain: Prefix { fid: fid, ops: *mut fi_ops_domain, mr: *mut fi_ops_mr }
    struct fi_ops_domain: Prefix {
        size: usize,
        av_open: Open<fid_domain, fi_av_attr, fid_av>,
        cq_open: Open<fid_domain, fi_cq_attr, fid_cq>,
        endpoint: Open<fid_domain, fi_info, fid_ep>,
    }

    struct fid_mr: Prefix { fid: fid, mem_desc: *mut c_void }
    struct fi_ops_mr: Prefix {
        size: usize,
        reg: unsafe extern "C" fn(
            *mut fid, *const c_void, usize, u64, u64, u64, u64, *mut *mut fid_mr, *mut c_void,
        ) -> c_int,
    }

    struct fid_av: Prefix { fid: fid, ops: *mut fi_ops_av }
    struct fi_ops_av: Prefix {
        size: usize,
        insert: unsafe extern "C" fn(
            *mut fid_av, *const c_void, usize, *mut u64, u64, *mut c_void,
        ) -> c_int,
    }

    struct fid_cq: Prefix { fid: fid, ops: *mut fi_ops_cq }
    struct fi_ops_cq: Prefix {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut c_void, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
    }

    struct fid_ep: Prefix {
        fid: fid,
        ops: Unused,
        cm: *mut fi_ops_cm,
        msg: Unused,
        rma: Unused,
        tagged: *mut fi_ops_tagged,
    }
    struct fi_ops_cm: Prefix {
        size: usize,
        setname: Unused,
        getname: unsafe extern "C" fn(*mut fid, *mut c_void, *mut usize) -> c_int,
    }
    struct fi_ops_tagged: Prefix {
        size: usize,
        recv: unsafe extern "C" fn(
            *mut fid_ep, *mut c_void, usize, *mut c_void, u64, u64, u64, *mut c_void,
        ) -> isize,
        recvv: Unused,
        recvmsg: Unused,
        send: unsafe extern "C" fn(
            *mut fid_ep, *const c_void, usize, *mut c_void, u64, u64, *mut c_void,
        ) -> isize,
    }
}

/// The room to give the library for a structure that its later releases have added to.
pub(super) const GROWN_BYTES: usize = 256;
