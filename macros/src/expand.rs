//! What `#[consumer]` adds beside the function: a type of the same name that builds its `Handler`.
//!
//! Types and functions have separate namespaces, so every path or `use` that reaches the function
//! reaches the type too.

use std::time::Duration;

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::{Error, FnArg, ItemFn, Path, Result, ReturnType, Signature};

use crate::attribute::Attribute;
use crate::signature::{self, Argument};

pub fn consumer(attribute: TokenStream, item: TokenStream) -> TokenStream {
    let added = match syn::parse2::<ItemFn>(item.clone()) {
        Ok(function) => companion(attribute, &function),
        Err(error) => {
            let fix = "`#[consumer]` goes on a function: `async fn name(message: Message) { .. }`";
            Error::new(error.span(), fix).into_compile_error()
        }
    };
    quote!(#item #added)
}

fn companion(attribute: TokenStream, function: &ItemFn) -> TokenStream {
    let is_consumer =
        |path: &Path| path.segments.last().is_some_and(|last| last.ident == "consumer");
    if let Some(second) = function.attrs.iter().find(|other| is_consumer(other.path())) {
        let fix = "a function takes one `#[consumer]`; write a handler for each topic, and let \
                   them call a shared function";
        return Error::new_spanned(second, fix).into_compile_error();
    }
    // A refused function keeps its type, so that `handlers![..]` adds no second error.
    let body = match build_handler(attribute, &function.sig) {
        Ok(body) => body,
        Err(error) if matches!(function.sig.inputs.first(), Some(FnArg::Receiver(_))) => {
            return error.into_compile_error();
        }
        Err(error) => error.into_compile_error(),
    };
    let visibility = &function.vis;
    let mut name = function.sig.ident.clone();
    // Lints skip what comes from a macro, so an unused handler is reported once, as a function.
    name.set_span(Span::call_site().located_at(name.span()));
    quote! {
        #[doc(hidden)]
        #[allow(non_camel_case_types)]
        #[derive(::core::fmt::Debug, ::core::clone::Clone, ::core::marker::Copy)]
        #visibility struct #name {}

        impl ::rocketmq_actors::__private::Consumer for #name {
            fn handler() -> ::rocketmq_actors::Handler {
                #body
            }
        }
    }
}

/// Each of the user's types meets one trait bound, once, so that a mistake gives one error.
fn build_handler(attribute: TokenStream, signature: &Signature) -> Result<TokenStream> {
    let (attribute, arguments) =
        match (Attribute::parse(attribute), signature::arguments(signature)) {
            (Err(mut first), Err(second)) => {
                first.combine(second);
                return Err(first);
            }
            (attribute, arguments) => (attribute?, arguments?),
        };
    let takes_batch = arguments.iter().any(Argument::is_batch);
    if let Some(batch) = &attribute.batch
        && !takes_batch
    {
        let fix = "`batch` needs an argument written as `Batch<T>`, such as \
                   `orders: Batch<Json<Order>>`; add one, or remove `batch`";
        return Err(Error::new_spanned(&batch.written, fix));
    }

    // Hygienic, so that they cannot hide a function of the same name.
    let [declaration, input, states, returns, element] =
        ["declaration", "input", "states", "returns", "element"]
            .map(|name| Ident::new(name, Span::mixed_site()));
    let (extractors, values): (Vec<_>, Vec<_>) = (arguments.iter().enumerate())
        .map(|(index, argument)| {
            let extractor = format_ident!("argument_{index}", span = Span::mixed_site());
            match argument {
                Argument::Batch { element: ty } => {
                    (quote!(let #element = #declaration.argument::<#ty>();), quote!(#input))
                }
                Argument::Other(ty) if takes_batch => (
                    quote!(let #extractor = #declaration.beside_batch::<#ty>();),
                    quote!(#extractor(#states)?),
                ),
                Argument::Other(ty) => (
                    quote!(let #extractor = #declaration.argument::<#ty>();),
                    quote!(#extractor.extract(#input, #states)?),
                ),
            }
        })
        .unzip();

    let name = &signature.ident;
    let declared = declare(name, &attribute);
    let output = output_type(signature);
    // A future that is not `Send` is reported at the function's name.
    let at_name = Span::call_site().located_at(name.span());
    let run = quote_spanned!(at_name=> #returns.run(#name(#(#values),*)));
    let call = quote!(move |#input, #states| ::core::result::Result::Ok(#run));
    let (conversion, finish) = if takes_batch {
        (quote!(for_batch), quote!(batch(#element, #call)))
    } else {
        (quote!(for_message), quote!(single(#call)))
    };
    Ok(quote! {
        let mut #declaration = #declared;
        #(#extractors)*
        let #returns = ::rocketmq_actors::__private::#conversion::<#output>();
        #declaration.#finish
    })
}

fn output_type(signature: &Signature) -> TokenStream {
    match &signature.output {
        ReturnType::Default => quote!(()),
        // `impl Display` cannot be named, only inferred.
        ReturnType::Type(_, ty) if signature::has_impl_trait(ty.to_token_stream()) => quote!(_),
        ReturnType::Type(_, ty) => quote!(#ty),
    }
}

fn declare(name: &Ident, attribute: &Attribute) -> TokenStream {
    let name = name.unraw().to_string();
    let topic = &attribute.topic;
    let (tag, timeout) = (option(attribute.tag.as_ref()), duration(attribute.timeout));
    let sql = attribute.sql.as_ref().map(|sql| quote!(.sql(#sql)));
    let retry = attribute.retry.as_ref().map(|retry| {
        let attempts = option(retry.attempts);
        let (backoff, max_backoff) = (duration(retry.backoff), duration(retry.max_backoff));
        quote!(.retry(#attempts, #backoff, #max_backoff))
    });
    let breaker = attribute.breaker.as_ref().map(|breaker| {
        let (is_on, rate, calls) =
            (breaker.is_on, option(breaker.failure_rate), option(breaker.min_calls));
        let patience = duration(breaker.patience);
        quote!(.breaker(#is_on, #rate, #calls, #patience))
    });
    let undecodable = attribute.retries_undecodable.map(|it| quote!(.retries_undecodable(#it)));
    let batch = attribute.batch.as_ref().map(|batch| {
        let (size, bytes, wait) = (option(batch.size), option(batch.bytes), duration(batch.wait));
        quote!(.batch_limits(#size, #bytes, #wait))
    });
    quote! {
        ::rocketmq_actors::__private::Declaration::new(#name, #topic, #tag, #timeout)
            #sql #retry #breaker #undecodable #batch
    }
}

fn duration(value: Option<Duration>) -> TokenStream {
    option(value.map(|value| {
        let (seconds, nanos) = (value.as_secs(), value.subsec_nanos());
        quote!(::core::time::Duration::new(#seconds, #nanos))
    }))
}

fn option(value: Option<impl ToTokens>) -> TokenStream {
    match value {
        Some(value) => quote!(::core::option::Option::Some(#value)),
        None => quote!(::core::option::Option::None),
    }
}
