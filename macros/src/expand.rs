//! What `#[consumer]` makes of a function or a method.
//!
//! A function moves into a wrapper of the same name, whose future carries the declaration in its
//! type. So every path or `use` that reaches the function reaches that too. A method stays as it
//! is, and gets a hidden method beside it.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Attribute, Error, FnArg, ItemFn, Pat, Path, Receiver, ReturnType};

use crate::declare::build_handler;
use crate::signature;

pub fn consumer(attribute: TokenStream, item: TokenStream) -> TokenStream {
    let function = match syn::parse2::<ItemFn>(item.clone()) {
        Ok(function) => function,
        Err(error) => {
            let fix = "`#[consumer]` goes on a function or a method: \
                       `async fn name(message: Message) { .. }`";
            let error = Error::new(error.span(), fix).into_compile_error();
            return quote!(#item #error);
        }
    };
    let is_consumer =
        |path: &Path| path.segments.last().is_some_and(|last| last.ident == "consumer");
    if let Some(second) = function.attrs.iter().find(|other| is_consumer(other.path())) {
        let fix =
            r#"a function takes one `#[consumer]`; list its topics, as in `topic = ["a", "b"]`"#;
        let error = Error::new_spanned(second, fix).into_compile_error();
        return quote!(#item #error);
    }
    match function.sig.inputs.first() {
        Some(FnArg::Receiver(receiver)) => method(attribute, &function, receiver),
        _ => free_function(attribute, function),
    }
}

/// The name of the method that builds the handler of `method`.
pub fn companion_of(method: &Ident) -> Ident {
    format_ident!("__consumer_{}", method, span = Span::call_site().located_at(method.span()))
}

fn method(attribute: TokenStream, function: &ItemFn, receiver: &Receiver) -> TokenStream {
    let ItemFn { vis, sig, .. } = function;
    let (service, name) = (Ident::new("service", Span::mixed_site()), &sig.ident);
    let callee = quote!(#service.#name);
    // A refused method keeps its companion, so that `handlers![..]` adds no second error.
    let body = build_handler(attribute, sig, callee, Some(&service))
        .unwrap_or_else(Error::into_compile_error);
    // With the user's own `self`, a topic can be a field.
    let (companion, this) = (companion_of(name), &receiver.self_token);
    quote! {
        #function

        #[doc(hidden)]
        #vis fn #companion(&#this, #service: ::std::sync::Arc<Self>) -> ::rocketmq_actors::Handler
        where
            Self: ::core::marker::Send + ::core::marker::Sync + 'static,
        {
            #body
        }
    }
}

fn free_function(attribute: TokenStream, mut inner: ItemFn) -> TokenStream {
    let (name, vis) = (inner.sig.ident.clone(), inner.vis.clone());
    let (outer_attributes, inner_attributes): (Vec<_>, _) =
        inner.attrs.drain(..).partition(describes_item);
    (inner.attrs, inner.vis) = (inner_attributes, syn::Visibility::Inherited);
    // Lints skip what comes from a macro, so an unused handler is reported once.
    let inner_name = &mut inner.sig.ident;
    inner_name.set_span(name.span().resolved_at(Span::call_site()));
    let callee = inner_name.to_token_stream();

    // A refused function keeps its wrapper, so that `handlers![..]` adds no second error.
    let body = build_handler(attribute, &inner.sig, callee.clone(), None)
        .unwrap_or_else(Error::into_compile_error);
    let (parameters, output, future) = match signature::arguments(&inner.sig) {
        Err(_) => (Vec::new(), quote!(()), quote!(async {})),
        Ok(_) => {
            let (names, parameters): (Vec<_>, _) = parameters(&inner).unzip();
            let output = match &inner.sig.output {
                ReturnType::Default => quote!(()),
                ReturnType::Type(_, output) => quote!(#output),
            };
            (parameters, output, quote!(#callee(#(#names),*)))
        }
    };
    let private = quote!(::rocketmq_actors::__private);
    // With the user's span, the compiler warns of a handler that is in no list.
    let head = quote_spanned! {name.span()=>
        #vis fn #name(#(#parameters),*)
            -> impl ::core::future::Future<Output = #output> + ::rocketmq_actors::__private::Consumer
    };
    let block = quote! {
            #inner

            struct __Declaration;

            impl #private::Consumer for __Declaration {
                fn handler() -> ::rocketmq_actors::Handler {
                    #body
                }
            }

            #private::marked(__Declaration, #future)
    };
    quote_spanned!(name.span()=> #(#outer_attributes)* #head { #block })
}

/// Other attributes, such as `tracing::instrument`, are about the body and stay with it.
fn describes_item(attribute: &Attribute) -> bool {
    const NAMES: [&str; 8] =
        ["doc", "deprecated", "must_use", "allow", "expect", "warn", "deny", "forbid"];
    matches!(attribute.style, syn::AttrStyle::Outer)
        && NAMES.iter().any(|name| attribute.path().is_ident(name))
}

/// The wrapper's parameters, each with its name. That is the user's where they have given one.
fn parameters(function: &ItemFn) -> impl Iterator<Item = (Ident, TokenStream)> {
    let typed = function.sig.inputs.iter().filter_map(|input| match input {
        FnArg::Typed(typed) => Some(typed),
        FnArg::Receiver(_) => None,
    });
    typed.enumerate().map(|(index, typed)| {
        let name = match &*typed.pat {
            Pat::Ident(it) if it.ident != function.sig.ident => {
                let mut name = it.ident.clone();
                name.set_span(Span::mixed_site());
                name
            }
            _ => format_ident!("argument_{index}", span = Span::mixed_site()),
        };
        let ty = &typed.ty;
        (name.clone(), quote!(#name: #ty))
    })
}
